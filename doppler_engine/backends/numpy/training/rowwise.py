"""The ops of training that work on each row alone."""

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.numpy import rowwise
from doppler_engine.backends.numpy.rotation import Turns
from doppler_engine.graph.parts import Activation, Norm, SoftCap
from doppler_engine.graph.training_ops import Heads, RopeParams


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


def squash_gradient(dy: Floats, y: Floats, function: SoftCap) -> Floats:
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
