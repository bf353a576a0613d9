"""The paged cache and attention over it. Every product's shape follows from the query's position alone."""

import numpy as np

from doppler_engine.arrays import Floats, Ints, round_up
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.backends.step import Capacity, Step
from doppler_engine.errors import RunError
from doppler_engine.graph.ops import Cache

_F16_OVERFLOW = 65520


class PagedStore:
    def __init__(self, cache: Cache, capacity: Capacity) -> None:
        self.cache = cache
        self._page_size = capacity.page_size
        dtype = np.float16 if capacity.cache_dtype == "f16" else np.float32
        self.slots = np.zeros((capacity.cache_slots, 2, cache.heads, cache.head_dim), dtype)

    def write(self, slots: Ints, keys_and_values: Floats) -> None:
        if self.slots.dtype == np.float16 and not np.abs(keys_and_values).max() < _F16_OVERFLOW:
            raise RunError(
                f"the keys or values of {self.cache.name} are NaN or too large for f16; "
                "try kv_cache.dtype=f32, and check the weights"
            )
        self.slots[slots] = keys_and_values

    def read(self, page_table: Ints, length: int, padded: int) -> tuple[Floats, Floats]:
        """A sequence's keys and values as [head, position, dim], with zeros from `length` to `padded`."""
        positions = np.arange(length)
        stored = self.slots.take(
            page_table[positions // self._page_size] * self._page_size + positions % self._page_size, 0
        )
        wide = np.empty((padded, *stored.shape[1:]), np.float32)
        wide[length:] = 0
        if stored.dtype == np.float16:
            _widen_finite_f16(stored.view(np.int16), wide[:length])
        else:
            wide[:length] = stored
        return wide[:, 0].transpose(1, 0, 2), wide[:, 1].transpose(1, 0, 2)


def _widen_finite_f16(bits: np.ndarray[tuple[int, ...], np.dtype[np.int16]], out: Floats) -> None:
    """Exact, and several times as fast as NumPy's cast: move the fields into place, then correct the exponent."""
    words = out.view(np.int32)
    np.left_shift(bits, 13, out=words, dtype=np.int32)
    words &= ~0x70000000
    out *= np.float32(2.0**112)


def attend_generated(queries: Floats, store: PagedStore, step: Step) -> Floats:
    grouped = queries.reshape(len(queries), store.cache.heads, -1, store.cache.head_dim)
    out = np.empty_like(grouped)
    for token, (sequence, position) in enumerate(zip(step.sequences.tolist(), step.positions.tolist(), strict=True)):
        keys, values = store.read(step.page_tables[sequence], position + 1, position + 1)
        out[token] = _weighted(grouped[token] @ keys.transpose(0, 2, 1), values)
    return out.reshape(queries.shape)


def attend_prompt(queries: Floats, store: PagedStore, step: Step, tile: int, workers: Workers) -> Floats:
    """Queries go in tiles at fixed positions, each against all keys up to its tile's end."""
    grouped = queries.reshape(len(queries), store.cache.heads, -1, store.cache.head_dim)
    out = np.empty_like(grouped)
    for start, stop in step.spans():
        first = int(step.positions[start])
        length = first + stop - start
        keys, values = store.read(step.page_tables[step.sequences[start]], length, round_up(length, tile))
        _attend_span(grouped[start:stop], first, keys, values, out[start:stop], tile, workers)
    return out.reshape(queries.shape)


def _attend_span(
    queries: Floats, first: int, keys: Floats, values: Floats, out: Floats, tile: int, workers: Workers
) -> None:
    count, heads, group, head_dim = queries.shape
    skipped = first % tile
    padded = np.zeros((heads, round_up(skipped + count, tile), group, head_dim), np.float32)
    padded[:, skipped : skipped + count] = queries.transpose(1, 0, 2, 3)
    tiles = padded.reshape(heads, -1, tile * group, head_dim)
    future = np.repeat(np.triu(np.ones((tile, tile), bool), 1), group, axis=0)

    def work(start: int, stop: int) -> None:
        for job in range(start, stop):
            head, index = divmod(job, tiles.shape[1])
            visible = first - skipped + (index + 1) * tile
            scores = tiles[head, index] @ keys[head, :visible].T
            np.copyto(scores[:, -tile:], -np.inf, where=future)
            tiles[head, index] = _weighted(scores, values[head, :visible])

    workers.split(heads * tiles.shape[1], work)
    out[:] = padded[:, skipped : skipped + count].transpose(1, 0, 2, 3)


def _weighted(scores: Floats, values: Floats) -> Floats:
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    return np.asarray((scores @ values) / scores.sum(axis=-1, keepdims=True))
