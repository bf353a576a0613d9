"""A stored tensor, read a few rows at a time so that no whole copy of the weights is ever needed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.formats import STORAGE, Format, stored_shape, widen

PIECE_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    name: str
    shape: tuple[int, ...]
    format: Format

    @abstractmethod
    def stored(self, start: int, stop: int) -> NDArray[Any]:
        """Entries `start` to `stop` of the first axis, as stored: see `stored_shape`."""

    def stored_at(self, rows: Ints) -> NDArray[Any]:
        """It reads all that lies between them, so they should be close together."""
        first = int(rows.min())
        return np.asarray(self.stored(first, int(rows.max()) + 1)[rows - first])

    def widened(self, start: int, stop: int) -> Floats:
        return np.ascontiguousarray(widen(self.stored(start, stop), self.format)[..., : self.shape[-1]])

    def read_as(self, format: Format, start: int, stop: int) -> NDArray[Any]:
        """`format` is its own, or f32."""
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
