"""Passes that merge ops into products. They look at the graph alone, never at a batch."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.ops import Axis, Epilogue, Op, Product, Value, inputs_of


def fuse_products(graph: Graph) -> Graph:
    """Turn every Linear into a Product, merged with the op that reads it where that is its only reader."""
    readers = _reader_counts(graph)
    linears = {op.out: op for op in graph.ops if isinstance(op, ops.Linear)}
    fused: list[Op] = []
    absorbed: set[Value] = set()
    for op in graph.ops:
        operands, epilogue = _as_epilogue(op)
        sources = [linears[value] for value in operands if value in linears and readers[value] == 1]
        if len(sources) == len(operands) and len({source.x for source in sources}) == 1:
            absorbed.update(operands)
            fused.append(Product(op.out, sources[0].x, None, tuple(source.projection for source in sources), epilogue))
        elif isinstance(op, ops.Linear):
            fused.append(Product(op.out, op.x, None, (op.projection,), None))
        else:
            fused.append(op)
    return Graph(tuple(op for op in fused if op.out not in absorbed))


def fuse_norms(graph: Graph, axes: Collection[Axis]) -> Graph:
    """On the given axes, move each norm into the one Product that reads it."""
    readers = _reader_counts(graph)
    norms = {op.out: op for op in graph.ops if isinstance(op, ops.RmsNorm) and op.out.axis in axes}
    fused: list[Op] = []
    absorbed: set[Value] = set()
    for op in graph.ops:
        if isinstance(op, Product) and op.x in norms and readers[op.x] == 1:
            absorbed.add(op.x)
            fused.append(replace(op, x=norms[op.x].x, norm=norms[op.x].norm))
        else:
            fused.append(op)
    return Graph(tuple(op for op in fused if op.out not in absorbed))


def _as_epilogue(op: Op) -> tuple[tuple[Value, ...], Epilogue]:
    match op:
        case ops.Add():
            return (op.branch,), ops.ThenAdd(op.residual)
        case ops.SwiGlu():
            return (op.gate, op.up), ops.ThenSwiGlu()
        case ops.RotateAndStore():
            return (op.queries, op.keys, op.values), ops.ThenRotateAndStore(op.rotation, op.cache)
    return (), None


def _reader_counts(graph: Graph) -> Counter[Value]:
    return Counter(value for op in graph.ops for value in inputs_of(op))
