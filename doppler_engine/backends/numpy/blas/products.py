"""Matrix products whose bits do not depend on the batch: BLAS only ever sees the same shapes."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div, round_up
from doppler_engine.artifacts.tensor import Tensor, row_ranges
from doppler_engine.backends.numpy.blas.tiling import BLOCK_ROWS, Tiling, at_once, by_blocks, by_tiles, is_same_at_once
from doppler_engine.backends.numpy.workers import ThreadPool
from doppler_engine.config.views import NumpyKernelsConfig

_GIL_RELEASE_OUTPUTS = 500
_TOKENS_STEP = 16  # so that few shapes need probing


@cache
def bands(length: int, least: int) -> list[slice]:
    """An even number of equal ones, which keeps two threads equally busy."""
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
        tiles, product = tiling.scatter(x), by_tiles
        tokens = min(len(tiles), round_up(len(x), _TOKENS_STEP))
        if tiling.is_in_order and all(is_same_at_once(*shape, tiling.size, tokens) for shape in self.tile_shapes):
            tiles, product = tiles[:tokens], at_once
        out = np.empty((len(tiles), len(self.rows)), np.float32)
        workers.each(self.tile_bands, lambda band: product(self.rows[band], tiles, tiling.size, out[:, band]))
        return tiling.gather(out)
