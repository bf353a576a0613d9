"""A stored tensor, read a few rows at a time so that no whole copy of the weights is ever needed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats

Format = Literal["f32", "f16", "bf16"]
# NumPy has no bfloat16, so its bits travel as integers.
STORAGE: dict[Format, np.dtype[Any]] = {"f32": np.dtype("<f4"), "f16": np.dtype("<f2"), "bf16": np.dtype("<u2")}
PIECE_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    name: str
    shape: tuple[int, ...]
    format: Format

    @abstractmethod
    def stored(self, start: int, stop: int) -> NDArray[Any]:
        """Entries `start` to `stop` of the first axis, as stored."""

    def widened(self, start: int, stop: int) -> Floats:
        stored = self.stored(start, stop)
        if self.format == "bf16":
            return np.asarray(np.left_shift(stored, 16, dtype=np.uint32)).view(np.float32)
        return stored.astype(np.float32)

    def whole(self) -> Floats:
        return self.widened(0, self.shape[0])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * STORAGE[self.format].itemsize

    def pieces(self) -> Iterator[tuple[int, int]]:
        return row_ranges(0, self.shape[0], max(1, PIECE_BYTES // self.row_bytes))

    def equals(self, other: "Tensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self.widened(*piece), other.widened(*piece)) for piece in self.pieces()
        )


def row_ranges(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + most, stop)) for first in range(start, stop, most))
