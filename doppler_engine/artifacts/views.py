"""Parts and rearrangements of a tensor, read on demand. Equal views are equal, so backends load each only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.tensor import BLOCKS, BlockFormat, Tensor
from doppler_engine.errors import InputError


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


_CODE_BYTES = 16


@dataclass(frozen=True, eq=False)
class _BlocksAndScales(Tensor):
    codes: Tensor
    exponents: Tensor

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        # There a byte holds two neighbours. In a GGML block it holds values i and i + 16.
        early, late = np.split(self.codes.stored(start, stop), 2, axis=-1)
        blocks = np.empty((*early.shape[:-1], 1 + _CODE_BYTES), np.uint8)
        blocks[..., 0] = self.exponents.stored(start, stop)
        blocks[..., 1::2] = (early & 15) | (late << 4)
        blocks[..., 2::2] = (early >> 4) | (late & 240)
        return blocks.reshape(*blocks.shape[:-2], -1)


def join_mxfp4(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each such pair becomes one tensor, under the name NAME_blocks."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if not name.endswith("_blocks") or codes.format != "u8":
            continue
        exponents = joined.pop(scales := name.removesuffix("_blocks") + "_scales", None)
        if not exponents or exponents.format != "u8" or codes.shape != (*exponents.shape, _CODE_BYTES):
            raise InputError(
                f"{name} is not MXFP4: that needs {scales}, with a byte for every {_CODE_BYTES} of its own"
            )
        shape = (*exponents.shape[:-1], exponents.shape[-1] * 2 * _CODE_BYTES)
        joined[name] = _BlocksAndScales(name, shape, "mxfp4", codes, exponents)
    return joined
