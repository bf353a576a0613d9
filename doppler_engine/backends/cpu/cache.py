"""The KV cache on the CPU. A `Store` is one tier of one layer, as arrays with a row for each slot."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.capacity import CACHE_BITS, CacheFormat, Capacity, Tier
from doppler_engine.backends.cpu.rowwise import Math
from doppler_engine.backends.host_memory import untouched_zeros
from doppler_engine.graph.parts import KvCache

F16_OVERFLOW = 65520


class _FloatCache:
    def __init__(self, format: CacheFormat, shape: tuple[int, int, int]) -> None:
        self._values = untouched_zeros(shape, np.float16 if format == "f16" else np.float32)
        self.arrays: list[NDArray[Any]] = [self._values]

    def write(self, slots: Ints, values: Floats) -> None:
        """What overflows f16 is stored as NaN, which ends the run when it reaches the logits."""
        if self._values.dtype == np.float16 and not np.abs(values).max() < F16_OVERFLOW:
            values = np.where(np.abs(values) < F16_OVERFLOW, values, np.float32("nan"))
        self._values[slots] = values

    def read(self, slots: Ints) -> Floats:
        return self._values[slots].astype(np.float32)


class _IntegerCache:
    """Keys or values quantised to int8 or int4, with an absmax scale for each token and head."""

    def __init__(self, format: CacheFormat, shape: tuple[int, int, int], math: Math) -> None:
        self._bits, self._math = CACHE_BITS[format], math
        self._codes = untouched_zeros((*shape[:2], shape[2] * self._bits // 8), np.int8)
        self._scales = untouched_zeros((*shape[:2], 1), np.float32)
        self.arrays: list[NDArray[Any]] = [self._codes, self._scales]

    def write(self, slots: Ints, values: Floats) -> None:
        scales = np.abs(values).max(axis=-1, keepdims=True) * (1 / (2 ** (self._bits - 1) - 1))
        codes = np.rint(values * self._math.reciprocal(np.where(scales > 0, scales, 1))).astype(np.int8)
        self._codes[slots] = codes if self._bits == 8 else (codes[..., ::2] & 15) | (codes[..., 1::2] << 4)
        self._scales[slots] = scales

    def read(self, slots: Ints) -> Floats:
        codes = self._codes[slots]
        if self._bits == 4:
            codes = np.stack([codes << 4 >> 4, codes >> 4], axis=-1).reshape(*codes.shape[:2], 2 * codes.shape[2])
        return np.asarray(codes * self._scales[slots])


Half = _FloatCache | _IntegerCache


class Store:
    def __init__(self, cache: KvCache, tier: Tier, capacity: Capacity, math: Math) -> None:
        self.tier = tier
        self.pool = capacity.pools.index(tier.window)
        self._page_size = capacity.page_size
        shape = capacity.cache_slots(tier.window), cache.heads, cache.head_dim
        self.halves: list[Half] = [
            _IntegerCache(format, shape, math) if format.startswith("int") else _FloatCache(format, shape)
            for format in tier.formats(cache)
        ]
        self.arrays = [array for half in self.halves for array in half.arrays]

    def slots(self, page_tables: Ints, positions: range) -> Ints:
        """The cache slots of `positions`, for one sequence's page tables or as a row for each of several."""
        page, place = np.divmod(np.arange(positions.start, positions.stop), self._page_size)
        return np.asarray(page_tables[..., self.pool, :].take(page, -1) * self._page_size + place)


def copy_to_cold(cold: Store, hot: Store, slots: Ints) -> None:
    """Compresses tokens into the cold tier, from their rounded copies in the hot one. `slots` is [token, pool]."""
    for source, target in zip(hot.halves, cold.halves, strict=True):
        target.write(slots[:, cold.pool], source.read(slots[:, hot.pool]))
