"""Which values can share a buffer."""

from collections import defaultdict
from itertools import count

from doppler_engine.graph.graph import Graph
from doppler_engine.graph.ops import Axis, Value, inputs_of


def assign_buffers(graph: Graph) -> dict[Value, int]:
    """Number the buffers. Values of one shape take turns, and an op never writes to a buffer that it reads."""
    last_reader = {value: op for op in graph.ops for value in inputs_of(op)}
    free: dict[tuple[Axis, int], list[int]] = defaultdict(list)
    fresh = count()
    buffers: dict[Value, int] = {}
    for op in graph.ops:
        spare = free[op.out.axis, op.out.width]
        buffers[op.out] = spare.pop() if spare else next(fresh)
        for value in dict.fromkeys(inputs_of(op)):
            if last_reader[value] is op:
                free[value.axis, value.width].append(buffers[value])
    return buffers
