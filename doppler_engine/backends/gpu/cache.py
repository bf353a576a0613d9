"""The buffers of the KV cache and of recurrent state. A layer's cache that exceeds one binding is split by KV head."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.backends.capacity import Capacity, Tier
from doppler_engine.backends.gpu.dispatch import BufferSpec
from doppler_engine.graph.parts import KvCache, RecurrentState

_SMALLER_CACHE = "lower kv_cache.num_pages (if contiguous, kv_cache.max_seq_len or scheduler.max_batch)"


class TierBuffers(NamedTuple):
    """One tier of one layer. Each part has as many heads, and is laid out as a whole cache of those would be."""

    parts: list[BufferSpec]
    pool: int
    page_bytes: int  # of one part
    runs: int  # in a page, of adjacent heads: a hot slot has its keys and then its values, a cold one has them in pairs

    def joined(self, pages: list[NDArray[Any]]) -> NDArray[Any]:
        """From each part's rows of pages to those of a cache that is not split."""
        runs = [rows.reshape(len(rows), self.runs, -1) for rows in pages]
        return pages[0] if len(pages) == 1 else np.concatenate(runs, axis=2).reshape(len(pages[0]), -1)

    def split(self, pages: NDArray[Any]) -> list[NDArray[Any]]:
        runs = np.split(pages.reshape(len(pages), self.runs, -1), len(self.parts), axis=2)
        return [np.ascontiguousarray(part).reshape(len(pages), -1) for part in runs]


def tier_buffers(cache: KvCache, capacity: Capacity, max_binding_bytes: int) -> list[TierBuffers]:
    """For each of the layer's tiers, in the fewest parts that fit."""
    tiers = capacity.tiers(cache.window)

    def size(tier: Tier, heads: int) -> int:
        return capacity.cache_slots(tier.window) * tier.token_bytes(cache) // cache.heads * heads

    divisors = (heads for heads in range(cache.heads, 0, -1) if cache.heads % heads == 0)
    heads = next((each for each in divisors if all(size(tier, each) <= max_binding_bytes for tier in tiers)), 1)
    label = "one layer's KV cache" if heads == cache.heads else "one head of a layer's KV cache"
    return [
        TierBuffers(
            [
                BufferSpec((cache, tier, first), "cache", size(tier, heads), label, _SMALLER_CACHE, None)
                for first in range(0, cache.heads, heads)
            ],
            capacity.pools.index(tier.window),
            capacity.page_size * tier.token_bytes(cache) // cache.heads * heads,
            capacity.page_size * (1 if tier.youngest else len(tier.formats(cache))),
        )
        for tier in tiers
    ]


def state_buffer(state: RecurrentState, capacity: Capacity) -> BufferSpec:
    size = capacity.states * max(4, math.prod(state.shape)) * 4
    return BufferSpec(state, "cache", size, "one layer's recurrent state", "lower scheduler.max_batch", None)
