"""Weights as the kernels want them: in their stored format, rows in pairs, cut to fit a binding."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, round_up
from doppler_engine.artifacts.formats import STORAGE, Format
from doppler_engine.artifacts.tensor import PIECE_BYTES, Tensor, row_ranges
from doppler_engine.backends.wgpu.program import BufferSpec, padded

_ADVICE = "raise backend.max_binding_bytes"


@dataclass(frozen=True)
class Segment:
    buffer: BufferSpec
    first_row: int
    rows: int


@dataclass(frozen=True)
class PackedMatrix:
    """Stacked tensors. In the first `paired` rows, each `block` of rows has its two halves interleaved."""

    tensors: tuple[Tensor, ...]
    paired: int
    block: int

    @property
    def format(self) -> Format:
        formats = {tensor.format for tensor in self.tensors}
        return formats.pop() if len(formats) == 1 else "f32"

    @property
    def columns(self) -> int:
        return self.tensors[0].shape[1]

    @property
    def rows(self) -> int:
        return round_up(sum(tensor.shape[0] for tensor in self.tensors), 2)

    def order(self) -> Ints:
        """For each packed row, its index among the stacked rows."""
        order = np.arange(self.rows)
        if self.paired:
            order[: self.paired] = order[: self.paired].reshape(-1, 2, self.block // 2).transpose(0, 2, 1).ravel()
        return order

    def segments(self, max_bytes: int) -> list[Segment]:
        row_bytes = padded(self.columns) * STORAGE[self.format].itemsize
        segments = []
        for start, stop in row_ranges(0, self.rows, max(2, max_bytes // row_bytes // 2 * 2)):
            content = partial(self._pieces, start, stop, max(1, PIECE_BYTES // row_bytes))
            buffer = BufferSpec(
                (self, start), "weights", (stop - start) * row_bytes, self.tensors[0].name, _ADVICE, content
            )
            segments.append(Segment(buffer, start, stop - start))
        return segments

    def _pieces(self, start: int, stop: int, piece_rows: int) -> Iterator[NDArray[Any]]:
        order = self.order()
        for first, last in row_ranges(start, stop, piece_rows):
            yield self._gather(order[first:last])

    def _gather(self, wanted: Ints) -> NDArray[Any]:
        piece = np.zeros((len(wanted), padded(self.columns)), STORAGE[self.format])
        for tensor in self.tensors:
            places = np.flatnonzero((wanted >= 0) & (wanted < tensor.shape[0]))
            if len(places):
                rows = wanted[places]
                read = tensor.stored if tensor.format == self.format else tensor.widened
                source = read(int(rows.min()), int(rows.max()) + 1)
                if len(source) == len(wanted) and source.shape == piece.shape and (np.diff(wanted) == 1).all():
                    return source
                piece[places, : self.columns] = source[rows - rows.min()]
            wanted = wanted - tensor.shape[0]
        return piece


def vector_buffer(key: Any, label: str, role: Literal["weights", "working"], values: Floats, advice: str) -> BufferSpec:
    flat = values.ravel()
    whole = np.pad(flat, (0, padded(len(flat)) - len(flat))) if len(flat) % 8 else flat
    return BufferSpec(key, role, whole.nbytes, label, advice, lambda: [whole])
