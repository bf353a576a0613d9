"""The paged cache and attention over it. Every product's shape follows from the query's position alone."""

from itertools import product

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div, round_up
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.backends.step import Capacity, Step
from doppler_engine.errors import RunError
from doppler_engine.graph.ops import Cache

_F16_OVERFLOW = 65520
_KEYS, _VALUES = 0, 1
_WORTH_A_THREAD = 50_000  # cached numbers; with fewer, two threads mostly wait for the GIL


class PagedStore:
    def __init__(self, cache: Cache, capacity: Capacity) -> None:
        self.cache = cache
        dtype = np.float16 if capacity.cache_dtype == "f16" else np.float32
        self.pages = np.zeros((2, capacity.pages, capacity.page_size, cache.heads, cache.head_dim), dtype)
        self._slots = self.pages.reshape(2, capacity.cache_slots, cache.heads, cache.head_dim).transpose(1, 0, 2, 3)

    def write(self, slots: Ints, keys_and_values: Floats) -> None:
        if self.pages.dtype == np.float16 and not np.abs(keys_and_values).max() < _F16_OVERFLOW:
            raise RunError(
                f"the keys or values of {self.cache.name} are NaN or too large for f16; "
                "try kv_cache.dtype=f32, and check the weights"
            )
        self._slots[slots] = keys_and_values

    def read(self, half: int, page_table: Ints, length: int, padded: int) -> Floats:
        """A sequence's keys or values as [head, position, dim], with zeros from `length` to `padded`."""
        _, _, page_size, *token_shape = self.pages.shape
        pages = page_table[: ceil_div(length, page_size)]
        whole_pages = self.pages[half, pages[0]] if len(pages) == 1 else self.pages[half].take(pages, 0)
        stored = whole_pages.reshape(-1, *token_shape)[:length]
        wide = np.empty((padded, *token_shape), np.float32)
        wide[length:] = 0
        if stored.dtype == np.float16:
            _widen_finite_f16(stored.view(np.int16), wide[:length])
        else:
            wide[:length] = stored
        return wide.transpose(1, 0, 2)


def _widen_finite_f16(bits: np.ndarray[tuple[int, ...], np.dtype[np.int16]], out: Floats) -> None:
    """Exact, and several times as fast as NumPy's cast: move the fields into place, then correct the exponent."""
    words = out.view(np.int32)
    np.left_shift(bits, 13, out=words, dtype=np.int32)
    words &= ~0x70000000
    out *= np.float32(2.0**112)


def attend_generated(queries: Floats, store: PagedStore, step: Step, workers: Workers) -> Floats:
    grouped = queries.reshape(len(queries), store.cache.heads, -1, store.cache.head_dim)
    out = np.empty_like(grouped)
    for token, (sequence, position) in enumerate(zip(step.sequences.tolist(), step.positions.tolist(), strict=True)):
        out[token] = _attend_token(grouped[token], store, step.page_tables[sequence], position + 1, workers)
    return out.reshape(queries.shape)


def _attend_token(queries: Floats, store: PagedStore, page_table: Ints, length: int, workers: Workers) -> Floats:
    halves = {}

    # Reading the cache is most of the work, so one thread reads the values while another scores the keys.
    def work(half: int) -> None:
        stored = store.read(half, page_table, length, length)
        halves[half] = _softmax(queries @ stored.transpose(0, 2, 1)) if half == _KEYS else stored

    if length * store.cache.heads * store.cache.head_dim >= _WORTH_A_THREAD:
        workers.each((_KEYS, _VALUES), work)
    else:
        work(_KEYS)
        work(_VALUES)
    return halves[_KEYS] @ halves[_VALUES]


def attend_prompt(queries: Floats, store: PagedStore, step: Step, tile: int, workers: Workers) -> Floats:
    """Queries go in tiles at fixed positions, each against all keys up to its tile's end."""
    grouped = queries.reshape(len(queries), store.cache.heads, -1, store.cache.head_dim)
    out = np.empty_like(grouped)
    for start, stop in step.spans():
        first = int(step.positions[start])
        length = first + stop - start
        page_table = step.page_tables[step.sequences[start]]
        keys, values = (store.read(half, page_table, length, round_up(length, tile)) for half in (_KEYS, _VALUES))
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

    def work(job: tuple[int, int]) -> None:
        index, head = job
        visible = first - skipped + (index + 1) * tile
        scores = tiles[head, index] @ keys[head, :visible].T
        np.copyto(scores[:, -tile:], -np.inf, where=future)
        tiles[head, index] = _softmax(scores) @ values[head, :visible]

    workers.each(list(product(reversed(range(tiles.shape[1])), range(heads))), work)
    out[:] = padded[:, skipped : skipped + count].transpose(1, 0, 2, 3)


def _softmax(scores: Floats) -> Floats:
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores
