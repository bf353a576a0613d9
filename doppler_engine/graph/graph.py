"""A model as a list of ops, and the builder with which a model is written."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from doppler_engine.artifacts.views import Permuted
from doppler_engine.graph import ops
from doppler_engine.graph.parts import (
    Activation,
    Axis,
    Columns,
    KvCache,
    Norm,
    Projection,
    RecurrentState,
    Site,
    SoftCap,
    Stack,
    Value,
)

log = logging.getLogger(__name__)

T = TypeVar("T", bound=ops.Op)


class Stage(NamedTuple):
    name: str
    layer: int | None

    def __str__(self) -> str:
        return self.name if self.layer is None else f"{self.layer}.{self.name}"


@dataclass(frozen=True)
class Graph:
    """Ops in the order in which they run. Tokens are drawn from, or scored by, `logits`."""

    ops: tuple[ops.Op, ...]
    logits: Value
    stages: dict[Stage, Columns]
    unused_tensors: tuple[str, ...] = ()  # patterns for the parts of the checkpoint that never run
    trained_floats: int = 0
    head_widths: dict[Stage, int] = field(default_factory=dict)  # of the stages that are divided into heads

    def each(self, kind: type[T]) -> list[T]:
        return [op for op in self.ops if isinstance(op, kind)]

    @property
    def sites(self) -> dict[Site, Projection]:
        return {part.site: part for op in self.each(ops.MatMul) for part in op.stacks[0] if part.site}

    @property
    def caches(self) -> list[KvCache]:
        return list(dict.fromkeys(op.cache for op in self.each(ops.Attention)))

    @property
    def states(self) -> list[RecurrentState]:
        return [op.state for op in self.ops if isinstance(op, ops.Convolve | ops.DeltaScan | ops.SelectiveScan)]

    @cached_property
    def readback(self) -> dict[Value, slice]:
        """The columns of the readback that each op writes, by its `out`."""
        places, start = {}, 0
        for op in self.ops:
            if width := op.readback_width:
                places[op.out] = slice(start, start + width)
                start += width
        return places

    @property
    def readback_width(self) -> int:
        return max((place.stop for place in self.readback.values()), default=0)


def _compact(part: Projection) -> Projection:
    assert isinstance(part.weight, Permuted)
    return replace(part, weight=part.weight.compact, site=part.site and replace(part.site, order=part.weight.order))


class Builder:
    """Every value is a stage of the current layer under its name."""

    def __init__(self) -> None:
        self.layer: int | None = None
        self._ops: list[ops.Op] = []
        self._stages: dict[Stage, Columns] = {}
        self._head_widths: dict[Stage, int] = {}
        self._has_decoded = False

    def graph(self) -> Graph:
        return Graph(tuple(self._ops), self._ops[-1].out, self._stages, head_widths=self._head_widths)

    def label(self, **stages: Value | Columns) -> None:
        for name, part in stages.items():
            self._stages[Stage(name, self.layer)] = part if isinstance(part, Columns) else Columns(part, 0, part.width)

    def divide_into_heads(self, width: int, *stages: str) -> None:
        self._head_widths |= {Stage(name, self.layer): width for name in stages}

    def value(self, name: str, width: int, axis: Axis = "tokens", depth: int = 1) -> Value:
        self.label(**{name: (value := Value(str(Stage(name, self.layer)), width, axis, depth))})
        return value

    def like(self, name: str, other: Value) -> Value:
        return self.value(name, other.width, other.axis, other.depth)

    def emit(self, op: ops.Op) -> Value:
        self._ops.append(op)
        return op.out

    def normalize(self, name: str, x: Value, norm: Norm) -> Value:
        return self.emit(ops.Normalize(self.like(name, x), x, norm))

    def add(self, name: str, residual: Value, x: Value, scale: float) -> Value:
        return self.emit(ops.Add(self.like(name, x), x, residual, scale))

    def activate(self, name: str, x: Value, function: Activation | SoftCap) -> Value:
        return self.emit(ops.Activate(self.like(name, x), x, function))

    def scale(self, name: str, x: Value, factor: float) -> Value:
        return self.activate(name, x, SoftCap("softcap", factor, None))

    def multiply(self, name: str, x: Value, factors: Value) -> Value:
        return self.emit(ops.Multiply(self.like(name, x), x, factors))

    def concatenate(self, name: str, *parts: Value | Columns, depth: int = 1) -> Value:
        """The parts end to end, cut into `depth` rows. Columns count through all of a token's rows."""
        spans = [part if isinstance(part, Columns) else Columns(part, 0, part.width * part.depth) for part in parts]
        sources = list(dict.fromkeys(span.value for span in spans))
        pieces = tuple(ops.Slice(sources.index(span.value), span.start, span.width) for span in spans)
        out = self.value(name, sum(span.width for span in spans) // depth, depth=depth)
        return self.emit(ops.Concatenate(out, pieces, *sources))

    def linear(self, name: str, x: Value, *stack: Projection) -> Value:
        return self.product(name, x, (stack,), None)

    def product(self, name: str, x: Value, stacks: tuple[Stack, ...], choices: Value | None) -> Value:
        out = self.value(name, sum(part.outputs for part in stacks[0]), x.axis, choices.width // 2 if choices else 1)
        weights = [part.weight for stack in stacks for part in stack]
        if orders := [weight.order for weight in weights if isinstance(weight, Permuted)]:
            if len(orders) == len(weights) and not choices and all(np.array_equal(orders[0], each) for each in orders):
                x = self.emit(ops.Permute(replace(x, name=f"{out.name} permuted input"), x, orders[0]))
                stacks = (tuple(map(_compact, stacks[0])),)
            elif not self._has_decoded:
                self._has_decoded = True
                log.info("act-order matrices of experts, or of one input in several orders, are decoded to f32 at load")
        return self.emit(ops.MatMul(out, x, stacks, choices))

    def select_outputs(self, name: str, x: Value) -> Value:
        return self.emit(ops.SelectOutputs(self.value(name, x.width, "outputs"), x))
