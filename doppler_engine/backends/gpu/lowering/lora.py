"""The adapters' updates to one product, in the buffer that kernels/fragments/updates.wgsl describes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import round_up
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, padded
from doppler_engine.backends.gpu.lowering.context import Operands, StepContext, given
from doppler_engine.backends.gpu.packing import PackedMatrix
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation

_RANK_BLOCK = 16


class LoraUpdate:
    @classmethod
    def of(
        cls, context: StepContext, op: ops.MatMul, matrix: PackedMatrix, adaptations: Sequence[Adaptation]
    ) -> Self | None:
        """None if no adapter touches the product."""
        ranks = {
            each: round_up(max(each.rank(part.site) for part in op.stacks[0]), _RANK_BLOCK) for each in adaptations
        }
        return cls(context, op, matrix, ranks) if any(ranks.values()) else None

    def __init__(
        self, context: StepContext, op: ops.MatMul, matrix: PackedMatrix, ranks: dict[Adaptation, int]
    ) -> None:
        self._context, self._op, self._matrix, self._ranks = context, op, matrix, ranks
        self._parts = op.stacks[0]
        self._lows = len(self._parts) * max(ranks.values())  # of one token
        self._low_floats = self._lows * max(map(context.capacity.tokens, context.capacity.token_classes))
        floats_per_rank = len(self._parts) * padded(matrix.columns) + matrix.rows
        sizes = (rank * floats_per_rank for rank in ranks.values())
        *self._starts, floats = accumulate(sizes, initial=4 * len(ranks) + self._low_floats)
        advice = "use fewer adapters at once, or lower scheduler.prefill_chunk"
        buffer = BufferSpec((op, "updates"), "adapters", 4 * floats, f"{op.out.name} adapters", advice, self._content)
        is_alternating = len(self._parts) == 2 and matrix.order()[1] == self._parts[0].outputs
        part_starts = tuple(accumulate((part.outputs for part in self._parts[:-1]), initial=0))
        self.operands = given(updates=buffer, update_parts=part_starts, parts_alternate=bool(is_alternating))
        self.operands |= given(only_entry=tuple(self._entries()[0].tolist()) if len(ranks) == 1 else None)

    def _entries(self) -> NDArray[Any]:
        places = zip(self._ranks.values(), self._starts, strict=True)
        return np.array([(rank, start, 4 * len(self._ranks), self._lows) for rank, start in places], np.uint32) // 4

    def shrink(self, product: Operands) -> Dispatch:
        """It reads what the product reads."""
        names = ("has_norm", "has_bias")
        operands = Operands({name: product.parameters[name] for name in names}, product.buffers) | self.operands
        return self._context.dispatch(
            f"{self._op.out.name} adapters",
            "shrink",
            operands | given(columns=self._matrix.columns),
            lambda shape: shape.tokens * self._lows // 4,
            lambda shape: 2.0 * shape.tokens * self._lows * self._matrix.columns,
        )

    def _content(self) -> Iterator[NDArray[Any]]:
        yield self._entries()
        yield np.zeros(self._low_floats, np.float32)
        for adaptation, rank in self._ranks.items():
            if rank:
                yield from self._matrices(adaptation, rank)

    def _matrices(self, adaptation: Adaptation, rank: int) -> tuple[NDArray[Any], NDArray[Any]]:
        columns, first = self._matrix.columns, 0
        all_a = np.zeros((len(self._parts), rank, padded(columns)), np.float32)
        all_b = np.zeros((self._matrix.rows, rank), np.float32)
        for index, part in enumerate(self._parts):
            if matrices := adaptation.matrices(part.site):
                a, b = matrices
                all_a[index, : len(a), :columns], all_b[first : first + len(b), : len(a)] = a, b
            first += part.outputs
        return all_a, all_b[self._matrix.order()]
