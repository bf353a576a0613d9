"""Weights as the kernels read them: in their stored format, with rows in pairs, and split to fit a binding."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Ints, ceil_div, round_up
from doppler_engine.artifacts.tensor import BLOCKS, STORAGE, Format, Tensor, bits_per_value, row_ranges, stored_shape
from doppler_engine.backends.arithmetic import CHUNK
from doppler_engine.backends.gpu.dispatch import BufferSpec, padded
from doppler_engine.config.rules import MatrixFacts

_ADVICE = "raise backend.max_binding_bytes"
_PIECE_VALUES = 2 << 20  # several threads hold a piece each
_FORMATS = list(STORAGE)
_INTERLEAVED_ROWS = 4
_TENSOR_ROWS = 16  # that one instruction of a tensor core adds up, in a gradient
_NIBBLES = 0x0F0F0F0F
Bytes = NDArray[np.uint8]
Words = NDArray[Any]  # of 32 bits, which NumPy's type hints lose in a shift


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
                yield to_planes(piece, format, self.columns) if format in BLOCKS else piece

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


class _Parts(NamedTuple):
    """A block's fields, each as [row, block, ...]. `codes` has a byte for each code, four to a word."""

    codes: Words
    minor: Bytes | None
    major: Bytes


def _words(data: Bytes, *shape: int) -> Words:
    return np.ascontiguousarray(data).view("<u4").reshape(*data.shape[:2], *shape)


def _nibbles(data: Bytes, run: int) -> Words:
    """Unpacks 4-bit codes. Every `run` bytes hold `run` in their low nibbles, and the next `run` in the high ones."""
    words = _words(data, -1, run // 4)
    return np.stack([words & _NIBBLES, (words >> 4) & _NIBBLES], axis=3).reshape(*data.shape[:2], -1)


def _high_bits(data: Bytes, bits: int) -> Words:
    """Every 32 bytes hold the high bits of 32 codes, then of the next 32 above those, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    fields = (_words(data, -1, 1, 8) >> shifts) & (0x01010101 * (2**bits - 1))
    return np.asarray(fields << 4, np.uint32).reshape(*data.shape[:2], -1)


def _six_bit_scales(packed: Bytes) -> Bytes:
    """The scale and minimum of each eighth of a block, side by side."""
    scales, minimums, rest = packed[..., :4], packed[..., 4:8], packed[..., 8:]
    early = np.stack([scales & 63, minimums & 63], axis=-1)
    late = np.stack([(rest & 15) | (scales >> 6 << 4), (rest >> 4) | (minimums >> 6 << 4)], axis=-1)
    return np.concatenate([early, late], axis=2)


def _q5_0(blocks: Bytes) -> _Parts:
    fifth = _words(np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little"), -1) << 4
    return _Parts(_nibbles(blocks[..., 6:], 16) | fifth, None, blocks[..., :2])


class _Layout(NamedTuple):
    code_bits: int
    minor_bytes: int  # for every 32 codes
    major_bytes: int
    split: Callable[[Bytes], _Parts]


_LAYOUTS: dict[Format, _Layout] = {
    "q8_0": _Layout(8, 0, 2, lambda b: _Parts(_words(b[..., 2:], -1) ^ np.uint32(0x80808080), None, b[..., :2])),
    "q4_0": _Layout(4, 0, 2, lambda b: _Parts(_nibbles(b[..., 2:], 16), None, b[..., :2])),
    "q5_0": _Layout(5, 0, 2, _q5_0),
    "mxfp4": _Layout(4, 0, 1, lambda b: _Parts(_nibbles(b[..., 1:], 16), None, b[..., :1])),
    "q4_k": _Layout(4, 2, 4, lambda b: _Parts(_nibbles(b[..., 16:], 32), _six_bit_scales(b[..., 4:16]), b[..., :4])),
    "q5_k": _Layout(
        5,
        2,
        4,
        lambda b: _Parts(
            _nibbles(b[..., 48:], 32) | _high_bits(b[..., 16:48], 1), _six_bit_scales(b[..., 4:16]), b[..., :4]
        ),
    ),
    "q6_k": _Layout(
        6,
        2,
        2,
        lambda b: _Parts(_nibbles(b[..., :128], 64) | _high_bits(b[..., 128:192], 2), b[..., 192:208], b[..., 208:]),
    ),
}


def plane_starts(format: Format, columns: int) -> tuple[int, ...]:
    """The word at which each plane begins, and then the row's length. Codes that are only padding are left out."""
    layout, groups = _LAYOUTS[format], ceil_div(columns, 32)
    low, high = (8, 0) if layout.code_bits == 8 else (4, layout.code_bits - 4)
    major = ceil_div(ceil_div(columns, BLOCKS[format].values) * layout.major_bytes, 4)
    return tuple(accumulate((groups * low, groups * high, ceil_div(groups * layout.minor_bytes, 4), major), initial=0))


def to_planes(stored: Bytes, format: Format, columns: int) -> Words:
    """Rows of GGML blocks, rearranged without loss for kernels/fragments/weights/planes.wgsl.

    A row becomes four planes of whole words, so that neighbouring threads read neighbouring words:
    - low: the low four bits of a chunk's eight codes, the first quad in the low nibbles; or two words of 8-bit codes
    - high: their fifth and sixth bits. Byte i of a word has those of code i of each quad, the first quad lowest
    - minor: the integer scales of sub-blocks
    - major: the scales of whole blocks

    Four rows are then interleaved word by word, so that one read serves all four.
    """
    layout, rows, starts = _LAYOUTS[format], len(stored), plane_starts(format, columns)
    codes, minor, major = layout.split(stored.reshape(rows, -1, BLOCKS[format].size))
    low: Words = codes.reshape(rows, -1)
    high = None
    if 4 < layout.code_bits < 8:
        bits = layout.code_bits - 4
        fields = ((low >> 4) & _NIBBLES).reshape(rows, -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint32)
        low, high = low & _NIBBLES, np.bitwise_or.reduce(fields, axis=-1)
    if layout.code_bits < 8:
        low = low[:, ::2] | (low[:, 1::2] << 4)
    out = np.zeros((round_up(rows, _INTERLEAVED_ROWS), 4 * starts[-1]), np.uint8)
    planes: tuple[NDArray[Any] | None, ...] = (low, high, minor, major)
    for plane, start, stop in zip(planes, starts, starts[1:], strict=False):
        if plane is not None:
            data = np.ascontiguousarray(plane).view(np.uint8).reshape(rows, -1)[:, : 4 * (stop - start)]
            out[:rows, 4 * start : 4 * start + data.shape[1]] = data
    return np.ascontiguousarray(out.view("<u4").reshape(-1, _INTERLEAVED_ROWS, starts[-1]).swapaxes(1, 2))
