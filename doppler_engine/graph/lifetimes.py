"""Which values can share a buffer."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from doppler_engine.graph.ops import Op
from doppler_engine.graph.parts import Axis, Value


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
