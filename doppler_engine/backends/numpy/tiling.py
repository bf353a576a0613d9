"""Placing tokens in tiles. BLAS may add in another order for another row of a tile."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from doppler_engine.arrays import Floats, Ints

BLOCK_ROWS = 16
_PROBES = 16

Product = Callable[[Floats, Floats], Floats]


def times_tiles(weights: Floats, tiles: Floats) -> Floats:
    """From [tile, token, input] to [tile, token, output]. With the weights on the left, BLAS is a quarter faster."""
    return (weights @ tiles.mT).mT


def blocks_times_tiles(weights: Floats, tiles: Floats) -> Floats:
    """The same, BLOCK_ROWS rows at a time. BLAS multiplies such small matrices without copying them first."""
    blocks = weights.reshape(-1, 1, BLOCK_ROWS, weights.shape[1]) @ tiles.mT
    return blocks.transpose(1, 3, 0, 2).reshape(*tiles.shape[:2], -1)


def alike_rows(shapes: Iterable[tuple[int, int]], size: int, product: Product) -> list[Ints]:
    """A tile's rows, in classes that give the same bits with weights of these shapes. BLAS must be on one thread."""
    classes = np.array([np.zeros(size, np.int64), *(_classes(*shape, size, product) for shape in shapes)])
    common = np.unique(classes.T, axis=0, return_inverse=True)[1].ravel()
    return [np.flatnonzero(common == number) for number in range(common.max() + 1)]


@cache
def _classes(rows: int, columns: int, size: int, product: Product) -> Ints:
    """Fills tiles with copies of one random token. Another order of sums would show in the last bits."""
    random = np.random.default_rng(0)
    weights, tokens = (random.random(shape, np.float32) - 0.5 for shape in ((rows, columns), (_PROBES, 1, columns)))
    products = product(weights, np.repeat(tokens, size, axis=1))
    first_with: dict[bytes, int] = {}
    return np.array([first_with.setdefault(products[:, row].tobytes(), row) for row in range(size)])


class Tiling:
    """Position p takes row p mod `size` or, to leave fewer rows empty, one that gives the same bits."""

    def __init__(self, positions: Ints, classes: list[Ints]) -> None:
        self.size = sum(map(len, classes))
        self._tiles, self._rows = np.empty((2, len(positions)), np.int64)
        for rows in classes:
            members = np.flatnonzero(np.isin(positions % self.size, rows))
            self._tiles[members], places = np.divmod(np.arange(len(members)), len(rows))
            self._rows[members] = rows[places]
        self.tile_count = int(self._tiles.max()) + 1

    def scatter(self, x: Floats) -> Floats:
        tiles = np.zeros((self.tile_count, self.size, x.shape[1]), np.float32)
        tiles[self._tiles, self._rows] = x
        return tiles

    def gather(self, tiles: Floats) -> Floats:
        return np.asarray(tiles[self._tiles, self._rows])
