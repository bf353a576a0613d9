"""The matrices of FP8, AWQ, GPTQ and compressed-tensors checkpoints, repacked without loss as `fp8` and `int4`."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, ceil_div
from doppler_engine.artifacts import views
from doppler_engine.artifacts.manifest import is_transposed
from doppler_engine.artifacts.quantization_config import Quantization, read_quantization
from doppler_engine.artifacts.tensor import BLOCKS, E4M3_VALUES, FLOATS, Format, Tensor, widen
from doppler_engine.errors import InputError

log = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]
Rows = Callable[[int, int], NDArray[Any]]  # gives a range of a matrix's rows
_CODES = re.compile(r"(.*)\.(qweight|weight_packed)")
_ACTIVATION_SCALES = re.compile(r"[._](activation|input|output|kv|[qkv])_(scale|zero_point)$")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbours, in their word
_ONE_IN_EACH_NIBBLE = 0x11111111
_LEAST_SCALE = 2.0**-126  # to a kernel, a subnormal one is zero


def unpack(tensors: dict[str, Tensor], config_json: dict[str, Any], source: str) -> dict[str, Tensor]:
    """Each quantised module's tensors become one, under the name and in the shape of the original weight."""
    packed = [name for name, tensor in tensors.items() if tensor.format == "e4m3" or _CODES.fullmatch(name)]
    if not packed or not (quantization := read_quantization(config_json)):
        return tensors
    left, matrices = _Unclaimed(tensors, quantization, source), {}
    for name in packed:
        if not (module := _CODES.fullmatch(name)):
            matrices[name] = _fp8(left, name)
            continue
        read = _compressed if module[2] == "weight_packed" else _awq if quantization.method == "awq" else _gptq
        matrix = read(left, module[1])
        is_turned = is_transposed(matrix.name, str(config_json.get("model_type")))
        matrices[matrix.name] = views.transposed(matrix) if is_turned else matrix
    if quantization.quantizes_activations:
        log.info("%s: its weights stay quantised, and its quantisation of activations is not applied", source)
    if left.decoded:
        log.info("%s: matrices %s are decoded to f32 at load", source, " or ".join(sorted(left.decoded)))
    return {name: each for name, each in left.tensors.items() if not _ACTIVATION_SCALES.search(name)} | matrices


class _Unclaimed:
    """The stored tensors that no matrix has taken yet."""

    def __init__(self, tensors: dict[str, Tensor], quantization: Quantization, source: str) -> None:
        self.tensors, self.quantization, self._source = dict(tensors), quantization, source
        self.decoded: set[str] = set()

    def take(self, name: str, formats: tuple[Format, ...], *shape: int | None) -> Tensor:
        """A size of None stands for any, and no sizes for any shape."""
        if not (tensor := self.tensors.pop(name, None)):
            raise InputError(f"{self._source} lacks the tensor {name}")
        fits = len(shape) == len(tensor.shape) and all(
            size in (None, own) for size, own in zip(shape, tensor.shape, strict=True)
        )
        if tensor.format not in formats or (shape and not fits) or 0 in tensor.shape:
            raise self.misfit(tensor)
        return tensor

    def misfit(self, tensor: Tensor) -> InputError:
        return InputError(
            f"{self._source}: {tensor.name}, {tensor.format} in the shape {list(tensor.shape)}, does not fit the "
            f"rest of its matrix or the {self.quantization.method} that config.json describes"
        )

    def groups(self, length: int, count: int, stated: tuple[int, ...], scales: Tensor) -> Ints:
        """The group of each row or column. The last may be short, so a stated size counts before an even share."""
        for size in (*stated, *([length // count] if length % count == 0 else [])):
            if ceil_div(length, size) == count:
                return np.arange(length) // size
        raise self.misfit(scales)

    def column_groups(self, index: str, columns: int, count: int, scales: Tensor) -> Ints:
        """With act-order, the tensor `index` scatters each group over the columns."""
        if index in self.tensors:
            groups: Ints = _all(tensor := self.take(index, ("i32", "i64"), columns)).astype(np.int64)
            if 0 <= groups.min() <= groups.max() < count:
                return groups
            if (groups != -1).any():  # compressed-tensors' mark for an index that was never set
                raise InputError(f"{self._source}: {tensor.name} names a group outside its matrix's {count}")
        return self.groups(columns, count, self.quantization.group_columns, scales)


def _all(tensor: Tensor) -> NDArray[Any]:
    return tensor.stored(0, tensor.shape[0] if tensor.shape else 1)


def _nibbles(words: NDArray[Any]) -> Bytes:
    """Eight codes for each word of the last axis, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(words), -1)


def _across(words: NDArray[Any], start: int, stop: int, places: list[int] | slice, added: int = 0) -> Bytes:
    """Some rows of a matrix that is stored transposed, with eight rows to a word."""
    codes = _nibbles(words[:, start // 8 : ceil_div(stop, 8)].view("<u4") + np.uint32(added))
    return codes.reshape(len(words), -1, 8)[..., places].reshape(len(words), -1)[:, start % 8 :][:, : stop - start].T


def _transposed_scales(scales: Tensor) -> Rows:
    return lambda start, stop: widen(_all(scales)[:, start:stop].T, scales.format)


def _awq(parts: _Unclaimed, module: str) -> Tensor:
    scales = parts.take(f"{module}.scales", FLOATS, None, None)
    count, rows = scales.shape
    codes = parts.take(f"{module}.qweight", ("i32",), None, ceil_div(rows, 8))
    zeros = parts.take(f"{module}.qzeros", ("i32",), count, ceil_div(rows, 8))
    return _int4(
        parts,
        module,
        (rows, parts.groups(codes.shape[0], count, parts.quantization.group_columns, scales)),
        lambda start, stop: _across(_all(codes), start, stop, _AWQ_PLACES),
        lambda start, stop: _across(_all(zeros), start, stop, _AWQ_PLACES),
        (_transposed_scales(scales), scales.format),
    )


def _gptq(parts: _Unclaimed, module: str) -> Tensor:
    scales = parts.take(f"{module}.scales", FLOATS, None, None)
    count, rows = scales.shape
    codes = parts.take(f"{module}.qweight", ("i32",), None, rows)
    zeros = parts.take(f"{module}.qzeros", ("i32",), count, ceil_div(rows, 8))
    # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour, and this carries it back.
    added = _ONE_IN_EACH_NIBBLE * parts.quantization.has_lowered_zeros
    return _int4(
        parts,
        module,
        (rows, parts.column_groups(f"{module}.g_idx", 8 * codes.shape[0], count, scales)),
        lambda start, stop: _nibbles(_all(codes)[:, start:stop].T),
        lambda start, stop: _across(_all(zeros), start, stop, slice(None), added),
        (_transposed_scales(scales), scales.format),
    )


def _compressed(parts: _Unclaimed, module: str) -> Tensor:
    """Its codes and zero points are signed, and are packed with 8 added."""
    rows, columns = _all(parts.take(f"{module}.weight_shape", ("i32", "i64"), 2)).tolist()
    codes = parts.take(f"{module}.weight_packed", ("i32",), rows, ceil_div(columns, 8))
    scales = parts.take(f"{module}.weight_scale", FLOATS, rows, None)
    count, zeros = scales.shape[1], parts.tensors.get(name := f"{module}.weight_zero_point")
    if zeros:  # early releases left them unpacked
        parts.take(name, ("i8", "i32"), rows if zeros.format == "i8" else ceil_div(rows, 8), count)

    def read_zeros(start: int, stop: int) -> NDArray[Any]:
        if not zeros:
            return np.full((stop - start, count), 8, np.uint8)
        if zeros.format == "i8":
            return np.asarray((zeros.stored(start, stop) + 8) & 15, np.uint8)
        return _across(_all(zeros).T, start, stop, slice(None))

    return _int4(
        parts,
        module,
        (rows, parts.column_groups(f"{module}.weight_g_idx", columns, count, scales)),
        lambda start, stop: _nibbles(codes.stored(start, stop))[:, :columns],
        read_zeros,
        (scales.widened, scales.format),
    )


def _int4(
    parts: _Unclaimed, module: str, layout: tuple[int, Ints], codes: Rows, zeros: Rows, scales: tuple[Rows, Format]
) -> Tensor:
    """scale * (code - zero). `layout` is the number of rows, and the group of each column."""
    name, (rows, groups), block = f"{module}.weight", layout, BLOCKS["int4"]
    shape, order = (rows, len(groups)), np.argsort(groups, kind="stable")
    is_sorted, of_blocks = bool((np.diff(groups) >= 0).all()), _of_blocks(groups[order], block.values)

    def read_scales(start: int, stop: int) -> Floats:
        values = _finite(scales[0](start, stop), name)
        return np.where(np.abs(values) < _LEAST_SCALE, np.float32(0), values)

    def decoded(start: int, stop: int) -> Floats:
        steps = codes(start, stop).astype(np.float32) - zeros(start, stop)[:, groups]
        return np.ascontiguousarray(steps * read_scales(start, stop)[:, groups], np.float32)

    def repacked(start: int, stop: int) -> Bytes:
        own = codes(start, stop) if is_sorted else codes(start, stop)[:, order]
        early, late = np.split(_in_blocks(own, block.values), 2, axis=-1)
        factors = read_scales(start, stop).view("<u4") | zeros(start, stop)
        return _blocks(factors[:, of_blocks], early | (late << 4))

    if scales[1] == "f32" or of_blocks is None:
        parts.decoded.add(
            "with 4-bit codes and f32 scales" if scales[1] == "f32" else "in groups that split 32 columns"
        )
        return views.lazy(name, shape, "f32", decoded)
    matrix = views.lazy(name, shape, "int4", repacked)
    return matrix if is_sorted else views.Permuted.of(matrix, order)


def _fp8(parts: _Unclaimed, name: str) -> Tensor:
    """A matrix, or a stack of them, with a scale for the whole, for each row or for each tile."""
    codes = parts.take(name, ("e4m3",))
    # Despite its name, `_scale_inv` multiplies too. Scales of one byte are powers of two.
    scales = parts.take(f"{name}_scale" if f"{name}_scale" in parts.tensors else f"{name}_scale_inv", (*FLOATS, "u8"))
    if len(codes.shape) not in (2, 3) or (len(codes.shape) == 3 and scales.shape[:1] != codes.shape[:1]):
        raise parts.misfit(scales)
    stack, (rows, columns) = codes.shape[:-2], codes.shape[-2:]
    if len(grid := (*scales.shape[len(stack) :], 1, 1)) > 4:
        raise parts.misfit(scales)
    of_rows = parts.groups(rows, grid[0], parts.quantization.group_rows, scales)
    of_columns = parts.groups(columns, grid[1], parts.quantization.group_columns, scales)
    of_blocks = _of_blocks(of_columns, BLOCKS["fp8"].values)

    def read(start: int, stop: int) -> NDArray[Any]:
        stored = _all(scales).reshape(*stack, *grid[:2])
        stored = stored[start:stop, of_rows] if stack else stored[of_rows[start:stop]]
        factors = _finite(
            widen(stored.astype("<u2") << 7, "bf16") if scales.format == "u8" else widen(stored, scales.format), name
        )
        if ((own := codes.stored(start, stop)) & 0x7F).max() == 0x7F:
            raise InputError(f"{name} has values that are not finite")
        if of_blocks is None:
            return np.asarray(E4M3_VALUES[own] * factors[..., of_columns])
        return _blocks(factors[..., of_blocks], _in_blocks(own, BLOCKS["fp8"].values))

    if of_blocks is None:
        parts.decoded.add("in FP8 tiles that split 128 columns")
    return views.lazy(name, codes.shape, "f32" if of_blocks is None else "fp8", read)


def _finite(scales: Floats, name: str) -> Floats:
    if not np.isfinite(scales).all():
        raise InputError(f"{name} has scales that are not finite")
    return scales


def _of_blocks(groups: Ints, size: int) -> Ints | None:
    """The group of each block of columns, or None if some block has several."""
    return groups[::size] if np.array_equal(groups[::size].repeat(size)[: len(groups)], groups) else None


def _in_blocks(codes: Bytes, size: int) -> Bytes:
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % size)]
    return np.pad(codes, padding).reshape(*codes.shape[:-1], -1, size)


def _blocks(words: NDArray[Any], codes: NDArray[Any]) -> Bytes:
    """Rows of blocks, each of which is a word and then its codes."""
    blocks = np.concatenate([np.ascontiguousarray(words).view(np.uint8).reshape(*words.shape, 4), codes], axis=-1)
    return blocks.reshape(*words.shape[:-1], math.prod(blocks.shape[-2:]))
