"""Lazy views of a tensor: slices, transposes, permutations and joins, whose rows are read only when asked for."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.tensor import BLOCKS, STORAGE, FloatFormat, Format, Tensor, block_of
from doppler_engine.errors import InputError

_MXFP4_CODE_BYTES = 16
_ORDER = "_column_order"


@dataclass(frozen=True)
class _View(Tensor):
    """Views with the same `key` are equal, so backends load them only once. Without one, a view equals only itself."""

    read: Callable[[int, int], NDArray[Any]] = field(compare=False)
    key: Hashable = field(default_factory=object)

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return self.read(start, stop)


def lazy(name: str, shape: tuple[int, ...], format: Format, read: Callable[[int, int], NDArray[Any]]) -> Tensor:
    """A tensor whose stored rows `read` makes."""
    return _View(name, shape, format, read)


@dataclass(frozen=True)
class Permuted(Tensor):
    """A matrix that stays quantised only with its columns in another order: `compact` is `self[:, order]`."""

    compact: Tensor
    order: Ints = field(compare=False)

    @classmethod
    def of(cls, compact: Tensor, order: Ints) -> "Permuted":
        return cls(compact.name, compact.shape, "f32", compact, order)

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return self.compact.widened(start, stop).take(np.argsort(self.order), axis=1)


def split_orders(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For RDRR: each permuted matrix as its compact form, with its order as a tensor beside it."""

    def parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not isinstance(tensor, Permuted):
            return {name: tensor}
        order = tensor.order.astype("<i4")
        return {
            name: tensor.compact,
            name + _ORDER: lazy(name, order.shape, "i32", lambda start, stop: order[start:stop]),
        }

    return {key: part for name, tensor in tensors.items() for key, part in parts(name, tensor).items()}


def join_orders(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    joined = dict(tensors)
    for name, matrix in tensors.items():
        if matrix.format == "int4" and (stored := joined.pop(name + _ORDER, None)):
            fits = stored.format == "i32" and stored.shape == matrix.shape[1:] and len(stored.shape) == 1
            if not fits or (np.sort(order := stored.stored(0, *stored.shape)) != np.arange(len(order))).any():
                raise InputError(f"{stored.name} is not an order of its matrix's columns")
            joined[name] = Permuted.of(matrix, order.astype(np.int64))
    return joined


@dataclass(frozen=True)
class _Transposed(Tensor):
    original: Tensor

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return np.ascontiguousarray(self.original.read_as(self.format, 0, self.shape[1])[:, start:stop].T)


def transposed(matrix: Tensor) -> Tensor:
    if original := untransposed(matrix):
        return original
    # Quantisation blocks run along rows, so a quantised matrix must be decoded.
    return _Transposed(matrix.name, matrix.shape[::-1], "f32" if matrix.format in BLOCKS else matrix.format, matrix)


def untransposed(matrix: Tensor) -> Tensor | None:
    """The matrix that this one is the transpose of, still in its stored format."""
    return matrix.original if isinstance(matrix, _Transposed) else None


def of_array(name: str, values: Floats) -> Tensor:
    """Constants that no checkpoint stores."""
    key = of_array, hashlib.sha256(values.tobytes()).digest()
    return _View(name, values.shape, "f32", lambda start, stop: values[start:stop], key)


def entry(tensor: Tensor, index: int) -> Tensor:
    """`tensor[index]`"""

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.asarray(tensor.stored(index, index + 1)[0, start:stop])

    return _View(tensor.name, tensor.shape[1:], tensor.format, read, (entry, tensor, index))


def runs(tensor: Tensor, first: int, length: int, period: int) -> Tensor:
    """A strided slice: from every `period` rows, the `length` that begin at `first`."""
    if isinstance(tensor, Permuted):
        return Permuted.of(runs(tensor.compact, first, length, period), tensor.order)

    def read(start: int, stop: int) -> NDArray[Any]:
        run, place = np.divmod(np.arange(start, stop), length)
        return tensor.stored_at(first + run * period + place)

    shape = (tensor.shape[0] // period * length, *tensor.shape[1:])
    return _View(tensor.name, shape, tensor.format, read, (runs, tensor, first, length, period))


def rows_in_order(tensor: Tensor, order: Ints) -> Tensor:
    """`tensor[order]`"""
    shape = (len(order), *tensor.shape[1:])
    return _View(tensor.name, shape, tensor.format, lambda start, stop: tensor.stored_at(order[start:stop]))


def columns_in_order(matrix: Tensor, order: Ints) -> Tensor:
    """The matrix with equal groups of columns permuted. It stays quantised unless a group ends inside a block."""
    splits_blocks = matrix.shape[1] // len(order) % block_of(matrix.format).values
    format: Format = "f32" if splits_blocks else matrix.format

    def read(start: int, stop: int) -> NDArray[Any]:
        rows = matrix.read_as(format, start, stop)
        return rows.reshape(len(rows), len(order), -1)[:, order].reshape(rows.shape)

    return _View(matrix.name, matrix.shape, format, read)


def computed(tensor: Tensor, function: Callable[[Floats], Floats], shape: tuple[int, ...]) -> Tensor:
    """An elementwise `function` of the tensor, in a shape with the same first axis."""

    def read(start: int, stop: int) -> NDArray[Any]:
        return function(tensor.widened(start, stop)).reshape(stop - start, *shape[1:])

    return _View(tensor.name, shape, "f32", read)


def rounded(tensor: Tensor, format: FloatFormat) -> Tensor:
    """To the nearest, and ties to even. It refuses a finite value that would become infinite."""

    def read(start: int, stop: int) -> NDArray[Any]:
        bits = (values := tensor.widened(start, stop)).view(np.uint32)
        with np.errstate(over="ignore"):
            if format == "bf16":
                stored = np.where(np.isnan(values), 0x7FC0, (bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2")
            else:
                stored = values.astype(STORAGE[format])
        if format == "f16" and (np.isinf(stored) & np.isfinite(values)).any():
            raise InputError(f"{tensor.name} has values that are too large for f16")
        return stored

    return tensor if tensor.format == format else _View(tensor.name, tensor.shape, format, read)


def joined(parts: Sequence[Tensor], alternating: bool) -> Tensor:
    """Tensors of one shape, concatenated or interleaved along their second axis."""
    first = parts[0]
    shape = (first.shape[0], first.shape[1] * len(parts), *first.shape[2:])
    stays = all(part.format == first.format for part in parts) and (len(shape) > 2 or first.format not in BLOCKS)
    format: Format = first.format if stays else "f32"

    def read(start: int, stop: int) -> NDArray[Any]:
        stacked = np.stack([part.read_as(format, start, stop) for part in parts], 2 if alternating else 1)
        return stacked.reshape(stop - start, shape[1], *stacked.shape[3:])

    return _View(first.name, shape, format, read)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape, concatenated along their first axis."""
    first, rows = parts[0], parts[0].shape[0]
    format: Format = first.format if all(part.format == first.format for part in parts) else "f32"

    def read(start: int, stop: int) -> NDArray[Any]:
        met = ((parts[index], index * rows) for index in range(start // rows, (stop - 1) // rows + 1))
        return np.concatenate([part.read_as(format, max(start - at, 0), min(stop - at, rows)) for part, at in met])

    return _View(first.name, (rows * len(parts), *first.shape[1:]), format, read)


def join_mxfp4(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Transformers stores MXFP4 as NAME_blocks and NAME_scales. Each pair becomes one tensor, named NAME_blocks."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if not name.endswith("_blocks") or codes.format != "u8":
            continue
        exponents = joined.pop(scales := name.removesuffix("_blocks") + "_scales", None)
        if not exponents or exponents.format != "u8" or codes.shape != (*exponents.shape, _MXFP4_CODE_BYTES):
            raise InputError(
                f"{name} is not MXFP4: that needs {scales}, with a byte for every {_MXFP4_CODE_BYTES} of its own"
            )
        joined[name] = _mxfp4(name, codes, exponents)
    return joined


def _mxfp4(name: str, codes: Tensor, exponents: Tensor) -> Tensor:
    def read(start: int, stop: int) -> NDArray[Any]:
        # In Transformers a byte holds two neighbours. In a GGML block it holds values i and i + 16.
        early, late = np.split(codes.stored(start, stop), 2, axis=-1)
        blocks = np.empty((*early.shape[:-1], 1 + _MXFP4_CODE_BYTES), np.uint8)
        blocks[..., 0] = exponents.stored(start, stop)
        blocks[..., 1::2] = (early & 15) | (late << 4)
        blocks[..., 2::2] = (early >> 4) | (late & 240)
        return blocks.reshape(*blocks.shape[:-2], -1)

    return _View(name, (*exponents.shape[:-1], exponents.shape[-1] * 2 * _MXFP4_CODE_BYTES), "mxfp4", read)
