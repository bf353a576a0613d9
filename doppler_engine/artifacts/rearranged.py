"""Views that undo what another format's converter did to a tensor. Rows of blocks stay as they are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.formats import BLOCKS, BlockFormat
from doppler_engine.artifacts.tensor import Tensor


@dataclass(frozen=True, eq=False)
class _Rows(Tensor):
    original: Tensor
    order: Ints

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return self.original.stored_at(self.order[start:stop])


@dataclass(frozen=True, eq=False)
class _Columns(Tensor):
    original: Tensor
    order: Ints

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        rows = self.original.read_as(self.format, start, stop)
        return rows.reshape(len(rows), len(self.order), -1)[:, self.order].reshape(rows.shape)


@dataclass(frozen=True, eq=False)
class _Computed(Tensor):
    original: Tensor
    function: Callable[[Floats], Floats]

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return self.function(self.original.widened(start, stop)).reshape(stop - start, *self.shape[1:])


@dataclass(frozen=True, eq=False)
class _Joined(Tensor):
    parts: Sequence[Tensor]
    axis: int

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        stacked = np.stack([part.read_as(self.format, start, stop) for part in self.parts], self.axis)
        return stacked.reshape(stop - start, self.shape[1], *stacked.shape[3:])


def rows_in_order(tensor: Tensor, order: Ints) -> Tensor:
    """`tensor[order]`"""
    return _Rows(tensor.name, (len(order), *tensor.shape[1:]), tensor.format, tensor, order)


def columns_in_order(matrix: Tensor, order: Ints) -> Tensor:
    """With equal runs of columns put in `order`. Blocks stay if no run ends inside one."""
    splits_blocks = matrix.shape[1] // len(order) % BLOCKS.get(matrix.format, BlockFormat(1, 1)).values
    return _Columns(matrix.name, matrix.shape, "f32" if splits_blocks else matrix.format, matrix, order)


def computed(tensor: Tensor, function: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Tensor:
    """`function` of each value, in a shape with the same first axis."""
    return _Computed(tensor.name, shape, "f32", tensor, function)


def joined(parts: Sequence[Tensor], alternating: bool) -> Tensor:
    """Tensors of one shape, along their second axis: one after the other, or an entry of each in turn."""
    first = parts[0]
    shape = (first.shape[0], first.shape[1] * len(parts), *first.shape[2:])
    stays = all(part.format == first.format for part in parts) and (len(shape) > 2 or first.format not in BLOCKS)
    return _Joined(first.name, shape, first.format if stays else "f32", parts, 2 if alternating else 1)
