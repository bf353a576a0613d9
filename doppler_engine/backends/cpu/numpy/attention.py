"""Attention over the paged KV cache. Each matmul's shape depends only on the query's position, never on the batch."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, round_up
from doppler_engine.artifacts.tensor import row_ranges
from doppler_engine.backends.capacity import Tier
from doppler_engine.backends.cpu.cache import Store
from doppler_engine.backends.cpu.rowwise import soft_cap
from doppler_engine.backends.cpu.threads import ThreadPool
from doppler_engine.backends.step import Step
from doppler_engine.graph.ops import Attention

_KEYS, _VALUES = 0, 1
_WORTH_A_THREAD = 50_000  # cached numbers; with fewer, two threads mostly wait for the GIL
_KEY_BLOCK = 16
_QUERY_TILE = 16
_GROUP_SCORES = 200_000  # of the heads that are worked on together, so that they stay in a core's cache
_GROUP_KEYS = 1024  # so that a group's keys and values stay in a core's cache


class _Group(NamedTuple):
    """Generated tokens that read the same number of key blocks from each tier, and so run as one batch."""

    tokens: list[int]
    slots: list[Ints]  # for each tier, as [token, key]
    is_padding: NDArray[np.bool_]  # as [token, 1, 1, key], over all tiers


class TokenSlots:
    """The slots that each generated token of a step reads. Layers with the same tiers share them."""

    def __init__(self, step: Step, own_slots: Ints) -> None:
        self._step = step
        self._own_slots = own_slots
        self._found: dict[tuple[Tier, ...], list[_Group]] = {}

    def groups(self, stores: list[Store]) -> list[_Group]:
        if (tiers := tuple(store.tier for store in stores)) not in self._found:
            slots = [[self._of(store, token) for store in stores] for token in range(len(self._own_slots))]
            alike = defaultdict(list)
            for token, own in enumerate(slots):
                alike[tuple(round_up(len(part), _KEY_BLOCK) for part in own)].append(token)
            self._found[tiers] = [
                _padded(tokens[start:stop], slots, lengths)
                for lengths, tokens in alike.items()
                for start, stop in row_ranges(0, len(tokens), max(1, _GROUP_KEYS // sum(lengths)))
            ]
        return self._found[tiers]

    def _of(self, store: Store, token: int) -> Ints:
        position = int(self._step.positions[token])
        slots = store.slots(self._step.page_tables[self._step.sequences[token]], store.tier.visible(position, position))
        if not store.tier.youngest:
            slots[-1] = self._own_slots[token, store.pool]  # a drafted sibling's is not in the page table
        return slots


def _padded(tokens: list[int], slots: list[list[Ints]], lengths: tuple[int, ...]) -> _Group:
    """Pads the tokens' slots to `lengths` by repeating the last key, since other slots may hold anything."""
    tiers, is_padding = [], []
    for tier, length in enumerate(lengths):
        places, own = np.arange(length), [slots[token][tier] for token in tokens]
        tiers.append(np.stack([part.take(places, mode="clip") for part in own]))
        is_padding.append(places >= np.array([len(part) for part in own])[:, None])
    return _Group(tokens, tiers, np.concatenate(is_padding, axis=1)[:, None, None])


class PagedAttention:
    """One layer's attention. It takes pre-scaled queries, and works on them as [token, KV head, group, dim]."""

    def __init__(self, op: Attention, stores: list[Store], workers: ThreadPool) -> None:
        self._head_shape = op.cache.heads, op.cache.head_dim
        self._cap = op.cap
        self._sinks = op.sinks.whole().reshape(op.cache.heads, -1, 1) if op.sinks else None
        self._stores = stores
        self._workers = workers

    def of_generated(self, queries: Floats, slots: TokenSlots) -> Floats:
        grouped = queries.reshape(len(queries), self._head_shape[0], -1, self._head_shape[1])
        out = np.empty_like(grouped)
        for group in slots.groups(self._stores):
            out[group.tokens] = self._of_group(grouped[group.tokens], group)
        return out.reshape(queries.shape)

    def _of_group(self, queries: Floats, group: _Group) -> Floats:
        wide = np.empty((2, len(queries), group.is_padding.shape[-1], *self._head_shape), np.float32)
        weights = []

        # Reading the cache is most of the work, so one thread reads the values while another scores the keys.
        def work(half: int) -> None:
            start = 0
            for store, own in zip(self._stores, group.slots, strict=True):
                store.halves[half].read(own, wide[half, :, start : start + own.shape[1]])
                start += own.shape[1]
            if half == _KEYS:
                scores = self._scores(queries, wide[_KEYS].swapaxes(1, 2))
                np.copyto(scores, -np.inf, where=group.is_padding)
                weights.append(_softmax(scores, self._sinks))

        if wide[_KEYS].size >= _WORTH_A_THREAD:
            self._workers.each((_KEYS, _VALUES), work)
        else:
            work(_KEYS)
            work(_VALUES)
        return np.asarray(weights[0] @ wide[_VALUES].swapaxes(1, 2))

    def of_prompt(self, queries: Floats, step: Step) -> Floats:
        """Prefill. Queries go in tiles at fixed positions, each against all keys that any row of the tile can see."""
        grouped = queries.reshape(len(queries), self._head_shape[0], -1, self._head_shape[1])
        out = np.empty_like(grouped)
        for start, stop in step.spans():
            page_tables = step.page_tables[step.sequences[start]]
            out[start:stop] = self._of_span(grouped[start:stop], int(step.positions[start]), page_tables)
        return out.reshape(queries.shape)

    def _read_span(self, store: Store, page_tables: Ints, wanted: range, reach: range) -> Floats:
        """Keys and values as [2, head, position in `reach`, dim]. Unwanted positions may be invalid, so are zero."""
        wide = np.zeros((2, len(reach), *self._head_shape), np.float32)
        slots, start = store.slots(page_tables, wanted), wanted.start - reach.start
        for half, out in zip(store.halves, wide, strict=True):
            half.read(slots, out[start : start + len(slots)])
        return wide.swapaxes(1, 2)

    def _of_span(self, queries: Floats, first: int, page_tables: Ints) -> Floats:
        (count, heads, group, head_dim), tile = queries.shape, _QUERY_TILE
        skipped, origin = first % tile, first - first % tile
        padded = np.zeros((heads, round_up(skipped + count, tile), group, head_dim), np.float32)
        padded[:, skipped : skipped + count] = queries.transpose(1, 0, 2, 3)
        tiles = padded.reshape(heads, -1, tile * group, head_dim)
        places = np.repeat(np.arange(tile), group)[:, None]
        tiers = []
        for store in self._stores:
            wanted = store.tier.visible(first, first + count - 1)
            reach = store.tier.visible(origin, origin + padded.shape[1] - 1)
            tiers.append((store.tier, reach.start, self._read_span(store, page_tables, wanted, reach)))

        def work(job: tuple[int, slice]) -> None:
            index, head = job
            start, scores, values = origin + index * tile, [], []
            for tier, oldest, stored in tiers:
                if seen := tier.visible(start, start + tile - 1):
                    both = stored[:, head, seen.start - oldest : seen.stop - oldest]
                    scores.append(_masked(self._scores(tiles[head, index], both[_KEYS]), tier, start + places, seen))
                    values.append(both[_VALUES])
            sinks = None if self._sinks is None else np.tile(self._sinks[head], (1, tile, 1))
            tiles[head, index] = _softmax(_joined(scores, 2), sinks) @ _joined(values, 1)

        together = max(1, _GROUP_SCORES // (tile * group * (first + count)))
        head_groups = [slice(*each) for each in row_ranges(0, heads, together)]
        self._workers.each(list(product(reversed(range(tiles.shape[1])), head_groups)), work)
        return padded[:, skipped : skipped + count].transpose(1, 0, 2, 3)

    def _scores(self, queries: Floats, keys: Floats) -> Floats:
        scores = queries @ keys.swapaxes(-1, -2)
        return soft_cap(scores, self._cap) if self._cap else scores


def _joined(parts: list[Floats], axis: int) -> Floats:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _masked(scores: Floats, tier: Tier, positions: Ints, seen: range) -> Floats:
    """Applies the causal and window masks. Only a tile's worth of keys at either end can need masking."""
    keys, tile = np.arange(seen.start, seen.stop), _QUERY_TILE
    np.copyto(scores[..., -tile:], -np.inf, where=keys[-tile:] > positions - tier.youngest)
    if tier.window:
        np.copyto(scores[..., :tile], -np.inf, where=keys[:tile] <= positions - tier.window)
    return scores


def _softmax(scores: Floats, sinks: Floats | None) -> Floats:
    peaks = scores.max(axis=-1, keepdims=True)
    scores -= peaks
    np.exp(scores, out=scores)
    sums = scores.sum(axis=-1, keepdims=True)
    scores /= sums if sinks is None else sums + np.exp(sinks - peaks)
    return scores
