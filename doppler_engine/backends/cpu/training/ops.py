"""The ops of training other than matrix multiplication, and their gradients."""

from collections.abc import Iterator

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.tensor import row_ranges
from doppler_engine.backends.capacity import first_visible
from doppler_engine.backends.cpu import rowwise
from doppler_engine.backends.cpu.rowwise import Turns, soft_cap
from doppler_engine.graph.parts import Activation, Norm, SoftCap
from doppler_engine.graph.training_ops import AttentionParams, Heads, RopeParams


def norm_gradient(dy: Floats, x: Floats, norm: Norm) -> Floats:
    inverse = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.eps)
    gained = dy * norm.gains()
    return np.asarray((gained - x * ((gained * x).mean(axis=-1, keepdims=True) * inverse * inverse)) * inverse)


def _normed_heads(x: Floats, heads: Heads) -> list[Floats]:
    """Views of the queries and the keys, as [token, head, element]."""
    return np.split(x.reshape(len(x), -1, heads.width), [heads.queries, -heads.keys], axis=1)[:2]


def _rotate(x: Floats, turning: RopeParams, turns: Turns, backwards: bool) -> None:
    heads = x.reshape(len(x), -1, turning.heads.width)[:, : -turning.heads.keys]
    heads[...] = turns.turned(heads, turning.rotation, slice(None), backwards=backwards)


def turn(x: Floats, turning: RopeParams, turns: Turns) -> Floats:
    out = x.copy()
    for norm, part in zip(turning.norms or (), _normed_heads(out, turning.heads), strict=False):
        part[...] = rowwise.normalizer(norm)(part)
    _rotate(out, turning, turns, backwards=False)
    return out


def turn_gradient(dy: Floats, x: Floats, turning: RopeParams, turns: Turns) -> Floats:
    _rotate(out := dy.copy(), turning, turns, backwards=True)
    parts = zip(turning.norms or (), _normed_heads(out, turning.heads), _normed_heads(x, turning.heads), strict=False)
    for norm, part, before in parts:
        part[...] = norm_gradient(part, before, norm)
    return out


def gate_gradient(dy: Floats, x: Floats, function: Activation) -> Floats:
    gate, up = np.split(x, 2, axis=1)
    return np.hstack([dy * up * rowwise.activation_slope(gate, function), dy * rowwise.activate(gate, function)])


def softcap_gradient(dy: Floats, y: Floats, function: SoftCap) -> Floats:
    return np.asarray(dy * (function.scale * (1 - (y / function.cap) ** 2 if function.cap else 1)))


def cross_entropy(logits: Floats, targets: Ints) -> tuple[Floats, Floats]:
    """The losses, and the gradient of their sum."""
    wanted = np.arange(len(logits)), targets
    shares = logits - logits.max(axis=1, keepdims=True)
    gaps = shares[wanted]
    sums = np.exp(shares, out=shares).sum(axis=1)
    shares /= sums[:, None]
    shares[wanted] -= 1
    return np.log(sums) - gaps, shares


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
