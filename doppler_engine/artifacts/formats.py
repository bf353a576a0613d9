"""The formats in which weights are stored. Those with blocks are laid out as in GGML, a row at a time."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, ceil_div

# u8 is no format for weights: it holds masks, and the parts of a packed tensor.
Format = Literal["f32", "f16", "bf16", "u8", "q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "mxfp4"]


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
}
# NumPy has no bfloat16, so its bits travel as integers.
STORAGE: dict[Format, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "f16": np.dtype("<f2"),
    "bf16": np.dtype("<u2"),
    "u8": np.dtype("u1"),
    **dict.fromkeys(BLOCKS, np.dtype("u1")),
}


def bits_per_value(format: Format) -> float:
    """With the scales of its blocks."""
    block = BLOCKS.get(format) or BlockFormat(1, STORAGE[format].itemsize)
    return 8 * block.size / block.values


def stored_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """With blocks, the last axis counts bytes, and each row is padded to whole blocks."""
    if block := BLOCKS.get(format):
        return *shape[:-1], ceil_div(shape[-1], block.values) * block.size
    return shape


def widen(stored: NDArray[Any], format: Format) -> Floats:
    """The values, with those of any padding."""
    if format == "bf16":
        return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
    if format in BLOCKS:
        return decode_blocks(stored, format.upper())
    return stored.astype(np.float32)


def decode_blocks(rows: NDArray[np.uint8], ggml_type: str) -> Floats:
    import gguf  # slow to import, and most checkpoints do not need it

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[ggml_type]), np.float32)
