"""Array types and the integer arithmetic of sizes."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Words = NDArray[np.uint32]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def only_bit(index: int, count: int) -> Words:
    """A mask over `count` tokens that allows one."""
    mask = np.zeros(ceil_div(count, 32), np.uint32)
    mask[index // 32] = 1 << index % 32
    return mask


def all_bits(count: int) -> Words:
    return np.packbits(np.arange(32 * ceil_div(count, 32)) < count, bitorder="little").view(np.uint32)
