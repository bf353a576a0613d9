"""Weights as the kernels read them: in their stored format, with rows in pairs, and split to fit a binding."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Ints, round_up
from doppler_engine.artifacts.tensor import BLOCKS, STORAGE, Format, Tensor, bits_per_value, row_ranges, stored_shape
from doppler_engine.backends.arithmetic import CHUNK
from doppler_engine.backends.gpu.dispatch import BufferSpec, padded
from doppler_engine.backends.planes import plane_starts, to_planes
from doppler_engine.config.rules import MatrixFacts

_ADVICE = "raise backend.max_binding_bytes"
_PIECE_VALUES = 2 << 20  # several threads hold a piece each
_FORMATS = list(STORAGE)
_INTERLEAVED_ROWS = 4
_TENSOR_ROWS = 16  # that one instruction of a tensor core adds up, in a gradient


@dataclass(frozen=True)
class Segment:
    """Some rows of a matrix, or those rows of every expert. The fields are what fragments/matrix.wgsl is given."""

    weights: BufferSpec
    format: Format
    columns: int
    first_row: int
    rows: int
    planes: tuple[int, ...] | None


class Pairing(NamedTuple):
    """In each of the first `blocks` blocks of `size` rows, row i < `pairs` goes next to row i + `pairs`."""

    blocks: int
    size: int
    pairs: int


@dataclass(frozen=True)
class PackedMatrix:
    """A weight matrix made of stacked tensors: one stack, or one for each expert."""

    stacks: tuple[tuple[Tensor, ...], ...]
    pairing: Pairing | None

    @property
    def columns(self) -> int:
        return self.stacks[0][0].shape[1]

    @property
    def rows(self) -> int:
        return round_up(sum(tensor.shape[0] for tensor in self.stacks[0]), 2)

    def facts(self, chosen: int) -> MatrixFacts:
        """What tiling rules match on. With mixed formats, the first tensor's counts."""
        bits = int(bits_per_value(self.stacks[0][0].format))
        return MatrixFacts(self.columns, self.rows, bits, chosen, len(self.stacks))

    def order(self) -> Ints:
        """For each packed row, its index among the stacked rows."""
        order = np.arange(self.rows)
        if self.pairing:
            blocks, size, pairs = self.pairing
            paired = order[: blocks * size].reshape(blocks, size)[:, : 2 * pairs]
            paired[:] = paired.reshape(blocks, 2, pairs).transpose(0, 2, 1).reshape(blocks, -1)
        return order

    def segments(self, max_bytes: int) -> list[Segment]:
        segments = []
        for format, first, last in self._runs_of_one_format():
            planes = plane_starts(format, self.columns) if format in BLOCKS else None
            row_bytes = len(self.stacks) * (
                4 * planes[-1] if planes else padded(self.columns) * STORAGE[format].itemsize
            )
            unit = _INTERLEAVED_ROWS if planes else 2
            most = max_bytes // row_bytes
            for start, stop in row_ranges(first, last, most - most % _TENSOR_ROWS or max(unit, most - most % unit)):
                content, size = partial(self._pieces, format, start, stop), round_up(stop - start, unit) * row_bytes
                buffer = BufferSpec((self, start), "weights", size, self.stacks[0][0].name, _ADVICE, content)
                segments.append(Segment(buffer, format, self.columns, start, stop - start, planes))
        return segments

    def _runs_of_one_format(self) -> list[tuple[Format, int, int]]:
        """Row ranges of one format. Where experts, or the two rows of a pair, differ in format, that is f32."""
        widest = _FORMATS.index("f32")
        parts = [{tensor.format for tensor in alike} for alike in zip(*self.stacks, strict=True)]
        codes = [_FORMATS.index(formats.pop()) if len(formats) == 1 else widest for formats in parts]
        rows = np.repeat(codes, [tensor.shape[0] for tensor in self.stacks[0]]).take(self.order(), mode="clip")
        pairs = np.where(rows[::2] == rows[1::2], rows[::2], widest)
        edges = [0, *(np.flatnonzero(np.diff(pairs)) + 1).tolist(), len(pairs)]
        return [(_FORMATS[pairs[start]], 2 * start, 2 * stop) for start, stop in pairwise(edges)]

    def _pieces(self, format: Format, start: int, stop: int) -> Iterator[NDArray[Any]]:
        order = self.order()
        for stack in self.stacks:
            for first, last in row_ranges(start, stop, round_up(1 + _PIECE_VALUES // self.columns, _INTERLEAVED_ROWS)):
                piece = self._gather(stack, format, order[first:last])
                yield to_planes(piece, format, self.columns, _INTERLEAVED_ROWS) if format in BLOCKS else piece

    def _gather(self, stack: tuple[Tensor, ...], format: Format, wanted: Ints) -> NDArray[Any]:
        piece = np.zeros(stored_shape(format, (len(wanted), padded(self.columns))), STORAGE[format])
        for tensor in stack:
            places = np.flatnonzero((wanted >= 0) & (wanted < tensor.shape[0]))
            if len(places):
                rows = wanted[places]
                source = tensor.read_as(format, int(rows.min()), int(rows.max()) + 1)
                if not (np.diff(rows) == 1).all():
                    source = source[rows - rows.min()]
                if source.shape == piece.shape:
                    return np.ascontiguousarray(source)
                piece[places, : source.shape[1]] = source
            wanted = wanted - tensor.shape[0]
        return piece


def vector_buffer(key: Hashable, label: str, values: NDArray[Any], advice: str) -> BufferSpec:
    """A buffer of small constants, padded to whole chunks."""
    flat = values.ravel()
    whole = np.pad(flat, (0, -len(flat) % CHUNK)) if len(flat) % CHUNK else flat
    return BufferSpec(key, "working", whole.nbytes, label, advice, lambda: [whole])
