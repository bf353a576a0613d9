"""Parts and rearrangements of a tensor, read on demand. Equal views are equal, so backends load each only once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.artifacts.formats import BLOCKS
from doppler_engine.artifacts.tensor import Tensor


@dataclass(frozen=True)
class _View(Tensor):
    whole_tensor: Tensor


@dataclass(frozen=True)
class _Entry(_View):
    index: int

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return np.asarray(self.whole_tensor.stored(self.index, self.index + 1)[0, start:stop])


@dataclass(frozen=True)
class _Transposed(_View):
    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return np.ascontiguousarray(self.whole_tensor.read_as(self.format, 0, self.shape[1])[:, start:stop].T)


@dataclass(frozen=True)
class _Runs(_View):
    first: int
    length: int
    period: int

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        run, place = np.divmod(np.arange(start, stop), self.length)
        return self.whole_tensor.stored_at(self.first + run * self.period + place)


def entry(tensor: Tensor, index: int) -> Tensor:
    """`tensor[index]`"""
    return _Entry(tensor.name, tensor.shape[1:], tensor.format, tensor, index)


def transposed(matrix: Tensor) -> Tensor:
    if original := untransposed(matrix):
        return original
    # Blocks run along rows, so they cannot stay.
    return _Transposed(matrix.name, matrix.shape[::-1], "f32" if matrix.format in BLOCKS else matrix.format, matrix)


def runs(tensor: Tensor, first: int, length: int, period: int) -> Tensor:
    """Of every `period` rows, the `length` that begin at `first`."""
    shape = (tensor.shape[0] // period * length, *tensor.shape[1:])
    return _Runs(tensor.name, shape, tensor.format, tensor, first, length, period)


def untransposed(matrix: Tensor) -> Tensor | None:
    """The matrix that this one is the transpose of, with its blocks if it has any."""
    return matrix.whole_tensor if isinstance(matrix, _Transposed) else None
