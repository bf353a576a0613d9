"""Weight formats, and the `Tensor` interface. Tensors are read a few rows at a time, never copied whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, ceil_div

FloatFormat = Literal["f32", "f16", "bf16"]
# These are no formats for weights: they hold masks, and the parts of a packed tensor.
RawFormat = Literal["u8", "i8", "i32", "i64", "e4m3"]
Format = FloatFormat | RawFormat | Literal["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "mxfp4", "int4", "fp8"]
FLOATS: tuple[Format, ...] = get_args(FloatFormat)
RAW: tuple[Format, ...] = get_args(RawFormat)
PIECE_BYTES = 16 << 20


class BlockFormat(NamedTuple):
    values: int
    size: int


BLOCKS: dict[Format, BlockFormat] = {
    "q8_0": BlockFormat(32, 34),
    "q4_0": BlockFormat(32, 18),
    "q5_0": BlockFormat(32, 22),
    "q4_k": BlockFormat(256, 144),
    "q5_k": BlockFormat(256, 176),
    "q6_k": BlockFormat(256, 210),
    "mxfp4": BlockFormat(32, 17),
    # These two are ours, and a block begins with an f32 scale. An int4's has at most 11 significant bits, and its
    # lowest four hold the code of zero. Its codes lie as in q4_0, and those of fp8 are E4M3 floats.
    "int4": BlockFormat(32, 20),
    "fp8": BlockFormat(128, 132),
}
# With a fifth bit of exponent a code is an f16, of 1 / 256 of its value. The two codes for NaN are refused at load.
_CODES = np.arange(256, dtype=np.uint16)
E4M3_VALUES: Floats = ((_CODES & 0x7F) << 7 | (_CODES & 0x80) << 8).view(np.float16).astype(np.float32) * 256
# NumPy has no bfloat16, so its bits travel as integers.
STORAGE: dict[Format, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "bf16": np.dtype("<u2"),
    "u8": np.dtype("u1"),
    "i8": np.dtype("i1"),
    "i32": np.dtype("<i4"),
    "i64": np.dtype("<i8"),
    "e4m3": np.dtype("u1"),
    **dict.fromkeys(BLOCKS, np.dtype("u1")),
}


def block_of(format: Format) -> BlockFormat:
    """An unquantised format counts as having blocks of one value."""
    return BLOCKS.get(format) or BlockFormat(1, STORAGE[format].itemsize)


def bits_per_value(format: Format) -> float:
    """The average, counting the scales of its blocks."""
    return 8 * block_of(format).size / block_of(format).values


def stored_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the stored array. If quantised, its last axis counts bytes and is padded to whole blocks."""
    if block := BLOCKS.get(format):
        return *shape[:-1], ceil_div(shape[-1], block.values) * block.size
    return shape


def widen(stored: NDArray[Any], format: Format) -> Floats:
    """Converts or dequantises to float32, including any padding."""
    if format == "bf16":
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
    if format in ("int4", "fp8"):
        return _decode_own(stored, format)
    if format in BLOCKS:
        return decode_blocks(stored, format.upper())
    return stored.astype(np.float32)


def _decode_own(rows: NDArray[np.uint8], format: Format) -> Floats:
    blocks = rows.reshape(*rows.shape[:-1], rows.shape[-1] // BLOCKS[format].size, BLOCKS[format].size)
    words, codes = np.ascontiguousarray(blocks[..., :4]).view("<u4"), blocks[..., 4:]
    if format == "fp8":
        values = E4M3_VALUES[codes] * words.view("<f4")
    else:
        steps = np.concatenate([codes & 15, codes >> 4], axis=-1) - (words & 15).astype(np.float32)
        values = steps * (words >> 4 << 4).view("<f4")
    return np.asarray(values, np.float32).reshape(*rows.shape[:-1], math.prod(values.shape[-2:]))


def decode_blocks(rows: NDArray[np.uint8], ggml_type: str) -> Floats:
    import gguf  # slow to import, and most checkpoints do not need it

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[ggml_type]), np.float32)


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    name: str
    shape: tuple[int, ...]
    format: Format

    @abstractmethod
    def stored(self, start: int, stop: int) -> NDArray[Any]:
        """Entries `start` to `stop` of the first axis, as stored: see `stored_shape`."""

    def stored_at(self, rows: Ints) -> NDArray[Any]:
        """The given rows, as stored. It reads all rows between them too, so they should be close together."""
        first = int(rows.min())
        return np.asarray(self.stored(first, int(rows.max()) + 1)[rows - first])

    def widened(self, start: int, stop: int) -> Floats:
        return np.ascontiguousarray(widen(self.stored(start, stop), self.format)[..., : self.shape[-1]])

    def read_as(self, format: Format, start: int, stop: int) -> NDArray[Any]:
        """A range of rows in `format`, which must be the tensor's own or f32."""
        return self.stored(start, stop) if format == self.format else self.widened(start, stop)

    def whole(self) -> Floats:
        return self.widened(0, self.shape[0])

    @property
    def row_bytes(self) -> int:
        return math.prod(stored_shape(self.format, self.shape)[1:]) * STORAGE[self.format].itemsize

    def pieces(self) -> Iterator[tuple[int, int]]:
        return row_ranges(0, self.shape[0], max(1, PIECE_BYTES // (2 * math.prod(self.shape[1:]))))

    def equals(self, other: "Tensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self.widened(*piece), other.widened(*piece)) for piece in self.pieces()
        )


def row_ranges(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + most, stop)) for first in range(start, stop, most))
