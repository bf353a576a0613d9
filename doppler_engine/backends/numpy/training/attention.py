"""Attention among the tokens of each example, and its gradient. Scores are held for one block of queries at a time."""

from collections.abc import Iterator

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.tensor import row_ranges
from doppler_engine.backends.capacity import first_visible
from doppler_engine.backends.numpy.rowwise import soft_cap
from doppler_engine.graph.training_ops import AttentionParams, Heads


def attend(attention: AttentionParams, block: int, x: Floats, out: Floats) -> None:
    queries, keys, values = _parts(x, attention.heads)
    for own, seen, weights, _ in _blocks(queries, keys, attention, block):
        _grouped(out, attention.heads)[:, :, own] = weights @ values[:, :, seen]


def attend_gradient(attention: AttentionParams, block: int, dy: Floats, x: Floats, y: Floats, out: Floats) -> None:
    """`out` starts as zeros."""
    heads = attention.heads
    (queries, keys, values), (d_queries, d_keys, d_values) = _parts(x, heads), _parts(out, heads)
    mean_slopes = _grouped(dy * y, heads).sum(axis=-1, keepdims=True)
    dy = _grouped(dy, heads)
    for own, seen, weights, scores in _blocks(queries, keys, attention, block):
        slopes = weights * (dy[:, :, own] @ values[:, :, seen].mT - mean_slopes[:, :, own]) * attention.scale
        if attention.cap:
            slopes *= 1 - (scores / attention.cap) ** 2
        d_queries[:, :, own] = slopes @ keys[:, :, seen]
        d_keys[:, :, seen] += (slopes.mT @ queries[:, :, own]).sum(axis=1, keepdims=True)
        d_values[:, :, seen] += (weights.mT @ dy[:, :, own]).sum(axis=1, keepdims=True)


def _grouped(rows: Floats, heads: Heads) -> Floats:
    """A view as [key head, head of its group, token, element]."""
    return rows.reshape(len(rows), heads.keys, -1, heads.width).transpose(1, 2, 0, 3)


def _parts(x: Floats, heads: Heads) -> list[Floats]:
    edges = [heads.queries * heads.width, (heads.queries + heads.keys) * heads.width]
    return [_grouped(part, heads) for part in np.split(x, edges, axis=1)]


def _blocks(
    queries: Floats, keys: Floats, attention: AttentionParams, block: int
) -> Iterator[tuple[slice, slice, Floats, Floats]]:
    """Each block's queries, the keys that they see, the softmax's weights, and the scores."""
    for start, stop in row_ranges(0, queries.shape[2], block):
        own, seen = slice(start, stop), slice(first_visible(start, attention.window), stop)
        scores = (queries[:, :, own] * attention.scale) @ keys[:, :, seen].mT
        if attention.cap:
            scores = soft_cap(scores, attention.cap)
        ages = np.arange(start, stop)[:, None] - np.arange(seen.start, stop)
        weights = np.where((ages >= 0) & (ages < (attention.window or stop)), scores, -np.inf)
        weights = np.exp(weights - weights.max(axis=-1, keepdims=True))
        yield own, seen, weights / weights.sum(axis=-1, keepdims=True), scores
