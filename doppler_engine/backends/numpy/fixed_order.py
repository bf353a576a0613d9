"""Sums, roots and quotients in float32, with the bits that kernels/fragments/energy/arithmetic.wgsl gives them."""

import math

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.energy import QUAD, THREADS


def total(values: Floats) -> Floats:
    """Of the last axis, which holds four."""
    return values[..., 0] + values[..., 1] + values[..., 2] + values[..., 3]


def group_sums(terms: Floats) -> Floats:
    """A sum for each workgroup's part of the last axis. Each thread first adds its own four."""
    return _halved(total(_folded(terms, THREADS, QUAD)))


def strided_sum(terms: Floats) -> Floats:
    """Of the last axis, as one workgroup adds it. Unlike `sum`, `cumsum` promises to go in order."""
    return _halved(_folded(terms, THREADS).cumsum(axis=-2)[..., -1, :])


def inverse_root(values: Floats) -> Floats:
    guess = (np.uint32(0x5F375A86) - (values.view(np.uint32) >> 1)).view(np.float32)
    for _ in range(3):
        guess *= 1.5 - 0.5 * (values * guess * guess)
    return guess


def divided(values: Floats, positive: Floats) -> Floats:
    root = inverse_root(positive)
    return values * (root * root)


def _folded(terms: Floats, *block: int) -> Floats:
    """The last axis as blocks of that shape. Zeros fill up the last block."""
    *others, length = terms.shape
    if lacking := -length % math.prod(block):
        terms = np.concatenate([terms, np.zeros((*others, lacking), np.float32)], axis=-1)
    return terms.reshape(*others, -1, *block)


def _halved(terms: Floats) -> Floats:
    while half := terms.shape[-1] // 2:
        terms = terms[..., :half] + terms[..., half:]
    return terms[..., 0]
