"""Attention over the paged cache. Every product's shape follows from the query's position alone."""

from itertools import product

import numpy as np

from doppler_engine.arrays import Floats, Ints, round_up
from doppler_engine.backends.numpy.cache import KEYS, VALUES, PagedStore
from doppler_engine.backends.numpy.rowwise import soft_cap
from doppler_engine.backends.numpy.workers import Workers
from doppler_engine.backends.step import Step, first_visible
from doppler_engine.graph.ops import Attend

_WORTH_A_THREAD = 50_000  # cached numbers; with fewer, two threads mostly wait for the GIL


class Attention:
    """It takes queries that are scaled already, and works on them as [token, key head, group, dim]."""

    def __init__(self, op: Attend, store: PagedStore, workers: Workers) -> None:
        self._cache = op.cache
        self._cap = op.cap
        self._sinks = op.sinks.whole().reshape(op.cache.heads, -1, 1) if op.sinks else None
        self._store = store
        self._workers = workers

    def of_generated(self, queries: Floats, step: Step) -> Floats:
        grouped = queries.reshape(len(queries), self._cache.heads, -1, self._cache.head_dim)
        out = np.empty_like(grouped)
        for token, (sequence, position) in enumerate(
            zip(step.sequences.tolist(), step.positions.tolist(), strict=True)
        ):
            visible = range(first_visible(position, self._cache.window), position + 1)
            out[token] = self._of_token(grouped[token], step.page_tables[sequence, self._store.pool], visible)
        return out.reshape(queries.shape)

    def _of_token(self, queries: Floats, page_table: Ints, visible: range) -> Floats:
        halves = {}

        # Reading the cache is most of the work, so one thread reads the values while another scores the keys.
        def work(half: int) -> None:
            stored = self._store.read(half, page_table, visible, visible)
            halves[half] = _softmax(self._scores(queries, stored), self._sinks) if half == KEYS else stored

        if len(visible) * self._cache.heads * self._cache.head_dim >= _WORTH_A_THREAD:
            self._workers.each((KEYS, VALUES), work)
        else:
            work(KEYS)
            work(VALUES)
        return halves[KEYS] @ halves[VALUES]

    def of_prompt(self, queries: Floats, step: Step, tile: int) -> Floats:
        """Queries go in tiles at fixed positions, each against all keys that any place in the tile can see."""
        grouped = queries.reshape(len(queries), self._cache.heads, -1, self._cache.head_dim)
        out = np.empty_like(grouped)
        for start, stop in step.spans():
            page_table = step.page_tables[step.sequences[start], self._store.pool]
            out[start:stop] = self._of_span(grouped[start:stop], int(step.positions[start]), page_table, tile)
        return out.reshape(queries.shape)

    def _of_span(self, queries: Floats, first: int, page_table: Ints, tile: int) -> Floats:
        count, heads, group, head_dim = queries.shape
        window, skipped = self._cache.window, first % tile
        wanted = range(first_visible(first, window), first + count)
        reach = range(first_visible(first - skipped, window), round_up(wanted.stop, tile))
        keys, values = (self._store.read(half, page_table, wanted, reach) for half in (KEYS, VALUES))
        padded = np.zeros((heads, round_up(skipped + count, tile), group, head_dim), np.float32)
        padded[:, skipped : skipped + count] = queries.transpose(1, 0, 2, 3)
        tiles = padded.reshape(heads, -1, tile * group, head_dim)
        places = np.repeat(np.arange(tile), group)[:, None]
        future = np.arange(tile) > places

        def work(job: tuple[int, int]) -> None:
            index, head = job
            start = first - skipped + index * tile
            oldest = first_visible(start, window)
            seen = slice(oldest - reach.start, start + tile - reach.start)
            scores = self._scores(tiles[head, index], keys[head, seen])
            np.copyto(scores[:, -tile:], -np.inf, where=future)
            if window:
                np.copyto(scores[:, :tile], -np.inf, where=oldest + np.arange(tile) <= start + places - window)
            sinks = None if self._sinks is None else np.tile(self._sinks[head], (tile, 1))
            tiles[head, index] = _softmax(scores, sinks) @ values[head, seen]

        self._workers.each(list(product(reversed(range(tiles.shape[1])), range(heads))), work)
        return padded[:, skipped : skipped + count].transpose(1, 0, 2, 3)

    def _scores(self, queries: Floats, keys: Floats) -> Floats:
        scores = queries @ keys.swapaxes(-1, -2)
        return soft_cap(scores, self._cap) if self._cap else scores


def _softmax(scores: Floats, sinks: Floats | None) -> Floats:
    peaks = scores.max(axis=-1, keepdims=True)
    scores -= peaks
    np.exp(scores, out=scores)
    sums = scores.sum(axis=-1, keepdims=True)
    scores /= sums if sinks is None else sums + np.exp(sinks - peaks)
    return scores
