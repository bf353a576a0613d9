"""Matrix multiplication. Each output is one `fma` chain over the inputs, so no tile, batch or thread changes a bit."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, ceil_div, round_up
from doppler_engine.artifacts.tensor import STORAGE, Format, Tensor, widen
from doppler_engine.backends.cpu.llvm.code import F16, F32, I32, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.jit import compile_kernel, tile_lanes
from doppler_engine.backends.cpu.llvm.spin_pool import SpinPool, address
from doppler_engine.config.root import decided
from doppler_engine.config.sections import CompiledKernelsConfig

_CACHE_LINE = 64
_PREFETCH_BYTES = 4096
# What a panel holds for each row at a time. Two bf16 share a word, from which a shift and a mask widen them.
_UNITS: dict[Format, tuple[np.dtype[Any], Any]] = {
    "bf16": (np.dtype("<u4"), I32),
    "f16": (np.dtype("<u2"), F16),
    "f32": (np.dtype("<u4"), F32),
}


def held_format(stack: Sequence[Tensor]) -> Format:
    format = stack[0].format
    is_kept = format in _UNITS and all(tensor.format == format for tensor in stack) and stack[0].shape[1] % 2 == 0
    return format if is_kept else "f32"


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    return raw[-address(raw) % _CACHE_LINE :][:size].view(dtype).reshape(shape)


class Panels:
    """A matrix as [panel, input, row], so that a vector holds one input's weights for a panel's rows."""

    def __init__(self, height: int, width: int, format: Format, settings: CompiledKernelsConfig) -> None:
        self.height, self._width, self._format, self._block = height, width, format, settings.tile_tokens
        rows, unit = tile_lanes(), _UNITS[format][0]
        self._panels = _aligned_zeros((ceil_div(height, rows), width // _per_unit(format), rows), unit)
        self._kernel = compile_kernel(matmul, format, rows, decided(settings.row_tile))

    def fill(self, first: int, stored: NDArray[Any]) -> None:
        rows = self._panels.shape[2]
        units = np.ascontiguousarray(stored).view(self._panels.dtype)
        edges = [first, *range(round_up(first + 1, rows), first + len(units), rows), first + len(units)]
        for start, stop in pairwise(edges):
            panel, row = divmod(start, rows)
            self._panels[panel, :, row : row + stop - start] = units[start - first : stop - first].T

    def rows_at(self, ids: Ints) -> Floats:
        panel, row = np.divmod(ids, self._panels.shape[2])
        return widen(np.ascontiguousarray(self._panels[panel, :, row]).view(STORAGE[self._format]), self._format)

    def times(self, x: Floats, pool: SpinPool) -> Floats:
        panels, _, rows = self._panels.shape
        out = np.empty((len(x), panels * rows), np.float32)
        arrays = self._panels, np.ascontiguousarray(x), out
        items, work = panels * ceil_div(len(x), self._block), out.size * self._width
        pool.run(self._kernel, items, work, *arrays, panels, self._width, len(x), self._block)
        return out[:, : self.height]


def matmul(code: Code, format: Format, rows: int, tile_tokens: int) -> None:
    """A work item multiplies one panel by one block of tokens."""
    dtype, unit = _UNITS[format]
    weights, x, out = code.takes_arrays(unit, F32, F32)
    panels, width, tokens, block = code.takes_integers(4)
    per_unit = _per_unit(format)
    units = width // per_unit
    # Items are taken from the last to the first, and memory is read quickest forwards.
    panel, token = panels - 1 - code.item % panels, Variable(code.item // panels * block)
    weights, stop = weights.after(panel * units * rows), (token.now + block).at_most(tokens)
    for count in _tile_sizes(tile_tokens):
        for first in code.range(token.now, stop - (count - 1), count):
            inputs = [x.after((first + index) * width) for index in range(count)]
            sums = [Variable(code.floats(0, rows)) for _ in inputs]
            for place in code.range(0, units, 1):
                for ahead in range(0, rows * dtype.itemsize, _CACHE_LINE):
                    weights.prefetch(place * rows + (_PREFETCH_BYTES + ahead) // dtype.itemsize)
                for half, column in enumerate(_widened(weights.vector(place * rows, rows), format)):
                    for own, total in zip(inputs, sums, strict=True):
                        total.now = fma(column, own[place * per_unit + half], total.now)
            for index, total in enumerate(sums):
                out[((first + index) * panels + panel) * rows] = total.now
            token.now = first + count


def _per_unit(format: Format) -> int:
    return _UNITS[format][0].itemsize // STORAGE[format].itemsize


def _tile_sizes(most: int) -> list[int]:
    """Whole tiles first, and then powers of two for the tokens that are left."""
    return [most, *(1 << bit for bit in reversed(range((most - 1).bit_length())))]


def _widened(units: Number, format: Format) -> Iterator[Number]:
    if format == "bf16":
        yield (units << 16).cast("bitcast", F32)
        yield (units & -0x10000).cast("bitcast", F32)
    else:
        yield units.cast("fpext", F32)
