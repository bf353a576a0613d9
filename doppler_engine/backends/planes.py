"""Quantised weights as the kernels of every backend read them: in planes of codes and of scales."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import ceil_div, round_up
from doppler_engine.artifacts.tensor import BLOCKS, Format

_NIBBLES = 0x0F0F0F0F
Bytes = NDArray[np.uint8]
Words = NDArray[Any]  # of 32 bits, which NumPy's type hints lose in a shift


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


class PlaneLayout(NamedTuple):
    code_bits: int
    minor_bytes: int  # for every 32 codes
    major_bytes: int
    split: Callable[[Bytes], _Parts]
    zero_code: int = 0  # the code of a weight of zero
    has_minimum: bool = False  # which is taken off each weight
    has_halves: bool = False  # of 32 codes, with a scale each
    has_integers: bool = True  # otherwise its codes are floats, and it cannot multiply in int8


LAYOUTS: dict[Format, PlaneLayout] = {
    "q8_0": PlaneLayout(
        8, 0, 2, lambda b: _Parts(_words(b[..., 2:], -1) ^ np.uint32(0x80808080), None, b[..., :2]), 128
    ),
    "q4_0": PlaneLayout(4, 0, 2, lambda b: _Parts(_nibbles(b[..., 2:], 16), None, b[..., :2]), 8),
    "q5_0": PlaneLayout(5, 0, 2, _q5_0, 16),
    "mxfp4": PlaneLayout(4, 0, 1, lambda b: _Parts(_nibbles(b[..., 1:], 16), None, b[..., :1])),
    "int4": PlaneLayout(4, 0, 4, lambda b: _Parts(_nibbles(b[..., 4:], 16), None, b[..., :4]), has_minimum=True),
    "fp8": PlaneLayout(8, 0, 4, lambda b: _Parts(_words(b[..., 4:], -1), None, b[..., :4]), has_integers=False),
    "q4_k": PlaneLayout(
        4,
        2,
        4,
        lambda b: _Parts(_nibbles(b[..., 16:], 32), _six_bit_scales(b[..., 4:16]), b[..., :4]),
        has_minimum=True,
    ),
    "q5_k": PlaneLayout(
        5,
        2,
        4,
        lambda b: _Parts(
            _nibbles(b[..., 48:], 32) | _high_bits(b[..., 16:48], 1), _six_bit_scales(b[..., 4:16]), b[..., :4]
        ),
        has_minimum=True,
    ),
    "q6_k": PlaneLayout(
        6,
        2,
        2,
        lambda b: _Parts(_nibbles(b[..., :128], 64) | _high_bits(b[..., 128:192], 2), b[..., 192:208], b[..., 208:]),
        zero_code=32,
        has_halves=True,
    ),
}
INTEGER_FORMATS = tuple(format for format, layout in LAYOUTS.items() if layout.has_integers)


def plane_starts(format: Format, columns: int) -> tuple[int, ...]:
    """The word at which each plane begins, and then the row's length. Codes that are only padding are left out."""
    layout, groups = LAYOUTS[format], ceil_div(columns, 32)
    low, high = (8, 0) if layout.code_bits == 8 else (4, layout.code_bits - 4)
    major = ceil_div(ceil_div(columns, BLOCKS[format].values) * layout.major_bytes, 4)
    return tuple(accumulate((groups * low, groups * high, ceil_div(groups * layout.minor_bytes, 4), major), initial=0))


def to_planes(stored: Bytes, format: Format, columns: int, interleaved: int) -> Words:
    """Rows of GGML blocks, rearranged without loss, as [group of rows, word, row].

    A row becomes four planes of whole words, so that neighbouring threads read neighbouring words:
    - low: the low four bits of a chunk's eight codes, the first quad in the low nibbles; or two words of 8-bit codes
    - high: their fifth and sixth bits. Byte i of a word has those of code i of each quad, the first quad lowest
    - minor: the integer scales of sub-blocks
    - major: the scales of whole blocks

    Rows are then interleaved word by word, so that one read serves a group.
    """
    layout, rows, starts = LAYOUTS[format], len(stored), plane_starts(format, columns)
    codes, minor, major = layout.split(stored.reshape(rows, -1, BLOCKS[format].size))
    low: Words = codes.reshape(rows, -1)
    high = None
    if 4 < layout.code_bits < 8:
        bits = layout.code_bits - 4
        fields = ((low >> 4) & _NIBBLES).reshape(rows, -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint32)
        low, high = low & _NIBBLES, np.bitwise_or.reduce(fields, axis=-1)
    if layout.code_bits < 8:
        low = low[:, ::2] | (low[:, 1::2] << 4)
    out = np.zeros((round_up(rows, interleaved), 4 * starts[-1]), np.uint8)
    planes: tuple[NDArray[Any] | None, ...] = (low, high, minor, major)
    for plane, start, stop in zip(planes, starts, starts[1:], strict=False):
        if plane is not None:
            data = np.ascontiguousarray(plane).view(np.uint8).reshape(rows, -1)[:, : 4 * (stop - start)]
            out[:rows, 4 * start : 4 * start + data.shape[1]] = data
    return np.ascontiguousarray(out.view("<u4").reshape(-1, interleaved, starts[-1]).swapaxes(1, 2))
