"""Batch-invariant matrix multiplication in NumPy. BLAS may add in another order for another shape, or for another
row of a tile, so we probe which calls give the same bits and use only those.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div, round_up
from doppler_engine.artifacts.tensor import Tensor, row_ranges
from doppler_engine.backends.cpu.threads import ThreadPool
from doppler_engine.config.sections import NumpyKernelsConfig

BLOCK_ROWS = 32
_WIDE = 4096
_PROBES = 16
_MANY_TOKENS = 96
_GIL_RELEASE_OUTPUTS = 500
_TOKENS_STEP = 16  # so that few shapes need probing

# Takes weights, tokens as [token, input], the size of a tile, and the array to fill, as [token, output].
MatMulRoutine = Callable[[Floats, Floats, int, Floats], None]
Classes = tuple[tuple[int, ...], ...]


def by_tiles(weights: Floats, x: Floats, size: int, out: Floats) -> None:
    """A BLAS call for each tile. With the weights on the left, BLAS is a quarter faster."""
    for tile, result in enumerate(weights @ x.reshape(-1, size, x.shape[1]).mT):
        out[tile * size : (tile + 1) * size] = result.T


def by_blocks(weights: Floats, x: Floats, size: int, out: Floats) -> None:
    """Multiplies at most BLOCK_ROWS rows at a time, which BLAS does without copying them first."""
    rows = BLOCK_ROWS if x.shape[1] <= _WIDE else BLOCK_ROWS // 4
    blocks = weights.reshape(-1, 1, rows, x.shape[1]).mT
    results = out.reshape(-1, size, len(blocks), rows).transpose(2, 0, 1, 3)
    np.matmul(x.reshape(-1, size, x.shape[1]), blocks, out=results, order="C")


def at_once(weights: Floats, x: Floats, size: int, out: Floats) -> None:
    if len(x) < _MANY_TOKENS:
        by_tiles(weights, x, len(x), out)
    else:
        np.matmul(x, weights.T, out=out)


def _random(rows: int, columns: int, seed: int) -> Floats:
    return np.random.default_rng(seed).random((rows, columns), np.float32) - np.float32(0.5)


def _result(multiply: MatMulRoutine, weights: Floats, x: Floats, size: int) -> Floats:
    multiply(weights, x, size, out := np.empty((len(x), len(weights)), np.float32))
    return out


def alike_rows(shapes: Iterable[tuple[int, int]], size: int, multiply: MatMulRoutine) -> Classes:
    """Partitions a tile's rows into classes that give the same bits with weights of these shapes."""
    classes = np.array([np.zeros(size, np.int64), *(_classes(*shape, size, multiply) for shape in shapes)])
    common = np.unique(classes.T, axis=0, return_inverse=True)[1].ravel()
    return tuple(tuple(np.flatnonzero(common == number).tolist()) for number in range(common.max() + 1))


@cache
def _classes(rows: int, columns: int, size: int, multiply: MatMulRoutine) -> Ints:
    """Each row's class, probed with copies of one random token. Another order of sums would show in the last bits."""
    tokens = np.repeat(_random(_PROBES if rows < 256 else 2, columns, 1), size, axis=0)
    results = _result(multiply, _random(rows, columns, 0), tokens, size).reshape(-1, size, rows)
    first_with: dict[bytes, int] = {}
    return np.array([first_with.setdefault(results[:, row].tobytes(), row) for row in range(size)])


@cache
def is_same_at_once(rows: int, columns: int, size: int, tokens: int) -> bool:
    weights, x = _random(rows, columns, 0), _random(round_up(tokens, size), columns, 1)
    return np.array_equal(_result(at_once, weights, x[:tokens], size), _result(by_tiles, weights, x, size)[:tokens])


class Tiling:
    """Places tokens in tiles. Position p takes row p mod `size` or, to pack tighter, a row with the same bits."""

    def __init__(self, positions: Ints, classes: Classes) -> None:
        self.size = sum(map(len, classes))
        self.is_in_order = len(classes) == 1
        places = np.empty(len(positions), np.int64)
        for rows in map(np.array, classes):
            members = np.flatnonzero(np.isin(positions % self.size, rows))
            tiles, within = np.divmod(np.arange(len(members)), len(rows))
            places[members] = tiles * self.size + rows[within]
        self._places = slice(len(places)) if self.is_in_order else places
        self._rows = round_up(int(places.max()) + 1, self.size)

    def scatter(self, x: Floats) -> Floats:
        """The tokens in their rows of whole tiles, padded with zeros."""
        if self.is_in_order and len(x) == self._rows:
            return x
        tiles = np.zeros((self._rows, x.shape[1]), np.float32)
        tiles[self._places] = x
        return tiles

    def gather(self, tiles: Floats) -> Floats:
        return tiles[self._places]

    def times(self, weights: Floats, tiles: Floats) -> Floats:
        return _result(by_tiles, weights, tiles, self.size)


@cache
def bands(length: int, least: int) -> list[slice]:
    """Splits rows into equal bands. An even number of them keeps two threads equally busy."""
    height = round_up(ceil_div(length, round_up(least, 2)), BLOCK_ROWS)
    return [slice(*band) for band in row_ranges(0, length, height)]


class Matrix:
    """Weight matrices stacked into one float32 array, and cut into bands of rows that threads share out."""

    def __init__(self, tensors: Sequence[Tensor], kernels: NumpyKernelsConfig) -> None:
        self.height = height = sum(tensor.shape[0] for tensor in tensors)
        self._whole_blocks = np.zeros((round_up(height, BLOCK_ROWS), tensors[0].shape[1]), np.float32)
        self.rows = self._whole_blocks[:height]
        first = 0
        for tensor in tensors:
            for start, stop in tensor.pieces():
                self.rows[first + start : first + stop] = tensor.widened(start, stop)
            first += tensor.shape[0]
        self.row_bands = bands(len(self.rows), ceil_div(self.rows.nbytes, kernels.row_band_bytes))
        self.tile_bands = bands(len(self.rows), ceil_div(len(self.rows), kernels.tile_rows))
        self.tile_shapes = {(len(self.rows[band]), self.rows.shape[1]) for band in self.tile_bands}

    def rows_at(self, ids: Ints) -> Floats:
        return self.rows[ids]

    def times_rows(self, x: Floats, workers: ThreadPool) -> Floats:
        """A matrix-vector product for each band and token. A band stays in cache while the tokens pass."""
        out = np.empty((len(x), len(self.rows)), np.float32)
        workers.each(self.row_bands, lambda band: self.band_times_rows(band, x, out))
        return out

    def band_times_rows(self, band: slice, x: Floats, out: Floats) -> None:
        weights = self.rows[band]
        # Both make the same BLAS call. `matmul` loops over the tokens itself, but keeps the GIL if its output is small.
        if len(x) * len(weights) > _GIL_RELEASE_OUTPUTS:
            np.matmul(weights, x[:, :, None], out=out[:, band, None])
        else:
            for token in range(len(x)):
                weights.dot(x[token], out[token, band])

    def times_row_tiles(self, x: Floats, tiling: Tiling, workers: ThreadPool) -> Floats:
        tiles, weights = tiling.scatter(x), self._whole_blocks
        out = np.empty((len(tiles), len(weights)), np.float32)
        workers.each(
            bands(len(weights), workers.threads),
            lambda band: by_blocks(weights[band], tiles, tiling.size, out[:, band]),
        )
        return tiling.gather(out)[:, : len(self.rows)]

    def times_tiles(self, x: Floats, tiling: Tiling, workers: ThreadPool) -> Floats:
        tiles, multiply = tiling.scatter(x), by_tiles
        tokens = min(len(tiles), round_up(len(x), _TOKENS_STEP))
        if tiling.is_in_order and all(is_same_at_once(*shape, tiling.size, tokens) for shape in self.tile_shapes):
            tiles, multiply = tiles[:tokens], at_once
        out = np.empty((len(tiles), len(self.rows)), np.float32)
        workers.each(self.tile_bands, lambda band: multiply(self.rows[band], tiles, tiling.size, out[:, band]))
        return tiling.gather(out)
