"""The layout of a trainable adapter's LoRA A and B matrices in one flat array of parameters."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from doppler_engine.arrays import Floats
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph

# The optimiser's arrays, with a float for every parameter. `means` and `squares` are AdamW's two moments.
Slot = Literal["parameters", "gradients", "means", "squares"]
SLOTS: tuple[Slot, ...] = ("parameters", "gradients", "means", "squares")


class Block(NamedTuple):
    """A matrix's place in the flat parameters, or in an array of the same layout, such as the gradients."""

    start: int
    rows: int
    columns: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    def within(self, flat: Floats) -> Floats:
        return flat[self.start : self.stop].reshape(self.rows, self.columns)


class TrainedPart(NamedTuple):
    """One adapted projection of a stack. It writes `outputs` of the matmul, and reads `lows` of A x."""

    module: str
    outputs: slice
    lows: slice
    b: Block


@dataclass(frozen=True, eq=False)
class Lora:
    """The trainable adapter of one matmul. Its parts' A matrices are stacked into one."""

    a: Block
    parts: tuple[TrainedPart, ...]
    scale: float


@dataclass(frozen=True)
class Parameters:
    of_matmul: dict[ops.MatMul, Lora]
    count: int

    def matrices(self, flat: Floats) -> dict[str, tuple[Floats, Floats]]:
        """Views of A and B, by the name of their module."""
        return {
            part.module: (lora.a.within(flat)[part.lows], part.b.within(flat))
            for lora in self.of_matmul.values()
            for part in lora.parts
        }


def place_parameters(graph: Graph, targets: Collection[str], rank: int, scale: float) -> Parameters:
    """Lays out A and B for each module whose name ends with one of `targets`, such as q_proj."""
    of_matmul, count = {}, 0
    for op in graph.each(ops.MatMul):
        stops = accumulate(part.outputs for part in op.stacks[0])
        chosen = [
            (part.site.module, slice(stop - part.outputs, stop))
            for part, stop in zip(op.stacks[0], stops, strict=True)
            if part.site and part.site.module.rpartition(".")[2] in targets
        ]
        if not chosen:
            continue
        a, parts = Block(count, rank * len(chosen), op.x.width), []
        count = a.stop
        for index, (module, outputs) in enumerate(chosen):
            b = Block(count, outputs.stop - outputs.start, rank)
            parts.append(TrainedPart(module, outputs, slice(index * rank, (index + 1) * rank), b))
            count = b.stop
        of_matmul[op] = Lora(a, tuple(parts), scale)
    return Parameters(of_matmul, count)
