"""The layout of a trainable adapter's LoRA A and B matrices in one flat array of parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.errors import refuse
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.parts import Site

# The optimiser's arrays, with a float for every parameter. `means` and `squares` are AdamW's two moments.
Slot = Literal["parameters", "gradients", "means", "squares"]
SLOTS: tuple[Slot, ...] = ("parameters", "gradients", "means", "squares")
# Llama's names for the projections, which stand for these roles in every family.
_TARGETS = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "attention_out": "o_proj",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}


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
    """One adapted module of a stack. It writes `outputs` of the matmul, and reads `lows` of A x."""

    module: str
    outputs: slice
    lows: slice
    b: Block
    rows: Ints  # of the module's own B, for each of ours. A fused module may interleave its projections.


@dataclass(frozen=True, eq=False)
class Lora:
    """The trainable adapter of one matmul. Its parts' A matrices are stacked into one."""

    a: Block
    parts: tuple[TrainedPart, ...]
    scale: float
    columns: Ints  # of the modules' own A, for each of ours; see `Site.order`


@dataclass(frozen=True)
class Parameters:
    of_matmul: dict[ops.MatMul, Lora]
    count: int

    def matrices(self, flat: Floats) -> dict[str, tuple[Floats, Floats]]:
        """A and B as PEFT lays them out, by the name of their module. Only `flattened` writes them back."""
        return {
            part.module: (
                lora.a.within(flat)[part.lows].take(np.argsort(lora.columns), axis=1),
                part.b.within(flat)[np.argsort(part.rows)],
            )
            for lora in self.of_matmul.values()
            for part in lora.parts
        }

    def flattened(self, matrices: Mapping[str, tuple[Floats, Floats]]) -> Floats:
        flat = np.empty(self.count, np.float32)
        for lora in self.of_matmul.values():
            for part in lora.parts:
                a, b = matrices[part.module]
                lora.a.within(flat)[part.lows], part.b.within(flat)[:] = a[:, lora.columns], b[part.rows]
        return flat


def place_parameters(graph: Graph, targets: Collection[str], rank: int, scale: float) -> Parameters:
    """Lays out A and B for each module that `targets` name, such as q_proj."""
    of_matmul, count = {}, 0
    for op in graph.each(ops.MatMul):
        modules: dict[str, list[tuple[Site, range]]] = {}
        stop = 0
        for part in op.stacks[0]:
            own = range(stop, stop := stop + part.outputs)
            if part.site:
                modules.setdefault(part.site.module, []).append((part.site, own))
        chosen = [fused for fused in modules.values() if _is_target([site for site, _ in fused], targets)]
        if not chosen:
            continue
        a, parts = Block(count, rank * len(chosen), op.x.width), []
        count = a.stop
        for index, fused in enumerate(chosen):
            module, outputs = fused[0][0].module, slice(fused[0][1].start, fused[-1][1].stop)
            rows = np.concatenate([site.rows(len(own)) for site, own in fused])
            b = Block(count, outputs.stop - outputs.start, rank)
            parts.append(TrainedPart(module, outputs, slice(index * rank, (index + 1) * rank), b, rows))
            count = b.stop
        order = chosen[0][0][0].order
        of_matmul[op] = Lora(a, tuple(parts), scale, np.arange(op.x.width) if order is None else order)
    if not of_matmul:
        raise refuse("task.lora.target_modules", "this model has none of these projections")
    return Parameters(of_matmul, count)


def _is_target(fused: list[Site], targets: Collection[str]) -> bool:
    """Of the projections of one module."""
    names = [_TARGETS.get(site.role, site.role) for site in fused]
    if 0 < (named := sum(name in targets for name in names)) < len(names):
        module = fused[0].module.rpartition(".")[2]
        problem = f"this model has {', '.join(names)} as one module, {module}; name all of them or none"
        raise refuse("task.lora.target_modules", problem)
    return named > 0
