"""Matrix products whose bits do not depend on the batch: BLAS only ever sees the same shapes."""

from collections.abc import Sequence

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div, round_up
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.config.views import NumpyKernels


class Matrix:
    """Weight matrices stacked into one float32 array, padded with zero rows to whole blocks."""

    def __init__(self, tensors: Sequence[Tensor], kernels: NumpyKernels) -> None:
        self.outputs = sum(tensor.shape[0] for tensor in tensors)
        self.rows = np.zeros((round_up(self.outputs, kernels.row_block), tensors[0].shape[1]), np.float32)
        first = 0
        for tensor in tensors:
            for start, stop in tensor.pieces():
                self.rows[first + start : first + stop] = tensor.widened(start, stop)
            first += tensor.shape[0]
        self._blocks = self.rows.reshape(-1, 1, kernels.row_block, self.rows.shape[1])
        # An even number of equal bands keeps two threads equally busy.
        self._band = ceil_div(self.outputs, round_up(ceil_div(self.outputs, kernels.tile_rows), 2))

    def times_rows(self, x: Floats, workers: Workers) -> Floats:
        """A matrix-vector product for each block and token. A block stays in cache while the tokens pass."""
        blocks, _, block_rows, _ = self._blocks.shape
        columns = np.ascontiguousarray(x)[None, :, :, None]
        out = np.empty((blocks, len(x), block_rows, 1), np.float32)

        def work(start: int, stop: int) -> None:
            np.matmul(self._blocks[start:stop], columns, out=out[start:stop])

        workers.split(blocks, work)
        return out.transpose(1, 0, 2, 3).reshape(len(x), -1)[:, : self.outputs]

    def times_tiles(self, x: Floats, tiling: "Tiling", workers: Workers) -> Floats:
        tiles = tiling.scatter(x)
        out = np.empty((tiling.tiles, tiling.size, self.outputs), np.float32)

        def work(start: int, stop: int) -> None:
            for first in range(start * self._band, stop * self._band, self._band):
                band = slice(first, min(first + self._band, self.outputs))
                np.matmul(tiles, self.rows[band].T, out=out[:, :, band])

        workers.split(ceil_div(self.outputs, self._band), work)
        return tiling.gather(out)


class Tiling:
    """Places a step's tokens in tiles. BLAS treats a tile's rows differently, so position p takes row p mod size."""

    def __init__(self, positions: Ints, size: int) -> None:
        self.size = size
        taken = [0] * size
        places = []
        for row in (positions % size).tolist():
            places.append(taken[row] * size + row)
            taken[row] += 1
        self.tiles = max(taken)
        self._places = np.array(places)

    def scatter(self, x: Floats) -> Floats:
        tiles = np.zeros((self.tiles * self.size, x.shape[1]), np.float32)
        tiles[self._places] = x
        return tiles.reshape(self.tiles, self.size, -1)

    def gather(self, tiles: Floats) -> Floats:
        return tiles.reshape(self.tiles * self.size, -1)[self._places]
