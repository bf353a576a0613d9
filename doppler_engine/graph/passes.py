"""Passes over a graph: fusing ops, assigning buffers, and adding observers and interventions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from doppler_engine.graph import ops
from doppler_engine.graph.edits import EditSite
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.ops import Observe, Op
from doppler_engine.graph.parts import Axis, Value


@dataclass(frozen=True, eq=False)
class Fused(ops.Op):
    """An op, with the norm that made its input and the op that reads its result."""

    before: ops.Normalize | None
    main: ops.Op
    after: ops.Op | None

    @property
    def inputs(self) -> list[Value]:
        parts = [op for op in (self.before, self.main, self.after) if op]
        return [value for op in parts for value in op.inputs if not any(value is part.out for part in parts)]


def fuse(graph: Graph) -> list[Fused]:
    """An observed value that was merged away is computed again."""
    readers: dict[Value, list[ops.Op]] = defaultdict(list)
    for op in graph.ops:
        for value in () if isinstance(op, ops.Observe) else op.inputs:
            readers[value].append(op)
    leading = {
        op.out: op
        for op in graph.each(ops.Normalize)
        if not op.norm.bias and readers[op.out]
        if all(isinstance(reader, ops.MatMul) for reader in readers[op.out])
    }
    followed = {
        readers[op.out][0]: op for op in graph.ops if len(readers[op.out]) == 1 and _can_follow(op, readers[op.out][0])
    }
    absorbed = {*leading, *(op.out for op in followed.values())} - {op.x for op in graph.each(ops.Observe)}

    def fused(last: ops.Op) -> Fused:
        main = followed.get(last, last)
        before = leading.get(main.x) if isinstance(main, ops.MatMul) else None
        return Fused(last.out, before, main, None if main is last else last)

    return [fused(op) for op in graph.ops if op.out not in absorbed]


def unfused(graph: Graph) -> list[Fused]:
    """Every op has a kernel of its own, which gives the same bits."""
    return [Fused(op.out, None, op, None) for op in graph.ops]


def _can_follow(op: ops.Op, reader: ops.Op) -> bool:
    if isinstance(reader, ops.Add):
        return reader.x is op.out and isinstance(op, ops.MatMul | ops.Normalize | ops.MixExperts | ops.Embed)
    # A head's norm needs the whole head, and a product's workgroup has only a few rows.
    is_pairwise = isinstance(reader, ops.RopeAndCache) and not reader.norms
    return isinstance(op, ops.MatMul) and (is_pairwise or isinstance(reader, ops.Gate | ops.Activate))


def assign_buffers(ops: Sequence[Op], kept: Value | None) -> dict[Value, int]:
    """Number the buffers. Values of one shape take turns, and an op never writes to a buffer that it reads."""
    last_reader = {value: op for op in ops for value in op.inputs}
    free: dict[tuple[Axis, int, int], list[int]] = defaultdict(list)
    fresh = count()
    buffers: dict[Value, int] = {}
    for op in ops:
        spare = free[op.out.axis, op.out.width, op.out.depth]
        if op.out not in buffers:  # a second op may finish what a first began
            buffers[op.out] = spare.pop() if spare else next(fresh)
        for value in dict.fromkeys(op.inputs):
            if last_reader[value] is op and value is not kept:
                free[value.axis, value.width, value.depth].append(buffers[value])
    return buffers


def with_interventions(graph: Graph, sites: Iterable[EditSite]) -> Graph:
    """Each site's op gets a new result, from which an `Intervene` makes the old one. So no reader changes."""
    if not (named := {site.name: site for site in sites}):
        return graph

    def edited(op: Op) -> tuple[Op, ...]:
        if not (site := named.get(op.out.name)):
            return (op,)
        unedited = replace(op.out, name=f"{op.out.name} unedited")
        return replace(op, out=unedited), ops.Intervene(op.out, unedited, site)

    return replace(graph, ops=tuple(each for op in graph.ops for each in edited(op)))


def with_observers(graph: Graph, observers: Iterable[Observe]) -> Graph:
    """Each runs straight after the op that makes its value."""
    of_value: dict[Value, list[Observe]] = defaultdict(list)
    for observer in observers:
        of_value[observer.x].append(observer)
    return replace(graph, ops=tuple(each for op in graph.ops for each in (op, *of_value[op.out])))
