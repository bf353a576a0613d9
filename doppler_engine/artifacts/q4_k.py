"""Encoding Q4_K: 256 values in 8 groups of 32, each value being `step * code - depth` with its group's step and depth.

Arrays are [place in the group, group], so every sum adds whole rows in one order. With nothing but IEEE arithmetic,
a block's bytes depend on neither the machine nor the blocks beside it.
"""

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats

_GROUP = 32
_GROUPS = 8
_TOP_CODE = 15
_TOP_FACTOR = 63
# A group's range is laid on each of these stretches of codes in turn. Those past 0 or 15 clip an extreme value.
_TRIALS = ((0.0, 15.0), (-0.45, 15.0), (0.0, 15.45), (-0.45, 15.45))


def encode_q4_k(values: Floats) -> NDArray[np.uint8]:
    """From [block, 256] to [block, 144]."""
    x = np.ascontiguousarray(values.reshape(-1, _GROUP).T)
    steps, depths = _fit(x)
    step_units, step_factors = _shared_unit(steps)
    depth_units, depth_factors = _shared_unit(depths)
    # The codes are chosen for the steps and depths as they are stored, so they make up for some of that rounding.
    codes = _codes(x, (step_units * step_factors).ravel(), (depth_units * depth_factors).ravel())
    pairs = codes.astype(np.uint8).T.reshape(-1, _GROUPS // 2, 2, _GROUP)
    factors = np.stack([step_factors, depth_factors], axis=1).astype(np.uint8)
    early, late = np.split(factors, 2, axis=2)
    parts = (
        step_units.view(np.uint8),
        depth_units.view(np.uint8),
        early | (late >> 4 << 6),
        (late[:, 0] & 15) | (late[:, 1] << 4),
        pairs[:, :, 0] | (pairs[:, :, 1] << 4),
    )
    return np.concatenate([part.reshape(len(values), -1) for part in parts], axis=1)


def _fit(x: Floats) -> tuple[Floats, Floats]:
    """For each trial's codes, the least-squares step and depth. Each group keeps its best."""
    # A depth cannot be negative, so code 0 never stands above zero.
    low = np.minimum(x.min(axis=0), 0)
    extent, total = x.max(axis=0) - low, x.sum(axis=0)
    best_steps, best_depths, best_gains = extent / _TOP_CODE, -low, np.full_like(low, -np.inf)
    for first, last in _TRIALS:
        steps = extent / (last - first)
        codes = _codes(x, steps, first * steps - low)
        count, weighted = codes.sum(axis=0), (codes * x).sum(axis=0)
        squares = np.square(codes, out=codes).sum(axis=0)
        steps = _ratio(_GROUP * weighted - count * total, _GROUP * squares - count * count)
        depths = np.maximum((steps * count - total) / _GROUP, 0)
        steps = np.where(depths > 0, steps, _ratio(weighted, squares))
        gains = steps * weighted - depths * total  # by how much the squared error is below that of zeros
        better = gains > best_gains
        for best, new in ((best_steps, steps), (best_depths, depths), (best_gains, gains)):
            np.copyto(best, new, where=better)
    return best_steps, best_depths


def _codes(x: Floats, steps: Floats, depths: Floats) -> Floats:
    codes = x + depths
    codes *= _ratio(np.float32(1), steps)
    return np.clip(np.rint(codes, out=codes), 0, _TOP_CODE, out=codes)


def _shared_unit(amounts: Floats) -> tuple[NDArray[np.float16], Floats]:
    """A block's eight amounts as 6-bit multiples of one f16."""
    amounts = amounts.reshape(-1, _GROUPS)
    exact = amounts.max(axis=1, keepdims=True) / _TOP_FACTOR
    units = exact.astype("<f2")
    # Tiny units are subnormal and coarse. One that was rounded down would put the largest amount out of reach.
    units = np.where(units < exact, np.nextafter(units, np.float16(np.inf)), units)
    return units, np.clip(np.rint(_ratio(amounts, units.astype(np.float32))), 0, _TOP_FACTOR)


def _ratio(above: Floats | np.float32, below: Floats) -> Floats:
    """Zero where `below` is too small to divide by, as in a group of equal values."""
    shape = np.broadcast_shapes(above.shape, below.shape)
    return np.divide(above, below, out=np.zeros(shape, np.float32), where=below > np.finfo(np.float32).tiny)
