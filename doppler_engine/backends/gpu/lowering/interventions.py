"""The `Intervene` op on a GPU: its dispatch, and the buffers through which a step's edits reach it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.gpu.dispatch import BufferSpec, padded, working_buffer
from doppler_engine.backends.gpu.lowering.context import SMALLER_STEPS, Dispatches, StepContext, given
from doppler_engine.backends.step import Step
from doppler_engine.graph import ops
from doppler_engine.graph.edits import Edit, TokenEdits
from doppler_engine.graph.graph import Graph


def _buffers(op: ops.Intervene, capacity: Capacity) -> tuple[BufferSpec, BufferSpec]:
    site, row_bytes = op.site, 4 * op.x.depth * padded(op.x.width)
    vectors = site.edits * (capacity.tokens if site.varies_by_token else capacity.sequences)
    return (
        working_buffer(f"the edits of {site.name}", 4 + 8 * site.edits * capacity.tokens, SMALLER_STEPS),
        working_buffer(f"the vectors of {site.name}", vectors * row_bytes, SMALLER_STEPS),
    )


def intervene(context: StepContext, op: ops.Intervene) -> Dispatches:
    edits, vectors = _buffers(op, context.capacity)
    operands = context.values(x=op.x, out=op.out) | given(edits=edits, vectors=vectors)
    operands |= given(columns=op.x.width, depth=op.x.depth, axis=op.x.axis)
    yield context.dispatch(op.out.name, "intervene", operands, lambda shape: shape.rows(op.x.axis))


class EditUploads:
    """Only what differs from the step before is uploaded, which for a batch that is decoding is nothing."""

    def __init__(self, graph: Graph, capacity: Capacity) -> None:
        self._buffers = {op: _buffers(op, capacity) for op in graph.each(ops.Intervene)}
        self._edits: Sequence[TokenEdits] | None = None
        self._vectors: dict[ops.Intervene, list[Edit]] = defaultdict(list)

    def of(self, step: Step) -> Iterator[tuple[BufferSpec, int, NDArray[Any]]]:
        if not self._buffers or (current := step.edits or [()] * len(step.positions)) == self._edits:
            return
        self._edits, by_site = current, step.edits_by_site()
        for op, (edits_buffer, vectors_buffer) in self._buffers.items():
            groups = by_site.get(op.site.name, [])
            numbers = {edit: n for n, edit in enumerate(dict.fromkeys(edit for _, own in groups for edit in own))}
            count = max((len(own) for _, own in groups), default=1)  # the kernel copies a row as its first edit
            table = np.zeros((len(current), count, 2), np.uint32)
            for tokens, own in groups:
                table[tokens, : len(own)] = [(edit.kind, numbers[edit]) for edit in own]
            yield edits_buffer, 0, np.append(np.uint32(count), table)
            if numbers and list(numbers) != self._vectors[op]:
                self._vectors[op] = list(numbers)
                rows = np.stack([edit.vector for edit in numbers]).reshape(-1, op.x.width)
                yield vectors_buffer, 0, np.pad(rows, ((0, 0), (0, padded(op.x.width) - op.x.width)))
