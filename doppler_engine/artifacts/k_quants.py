"""Encoders for GGML's Q4_K, Q5_K and Q6_K, which the gguf package only decodes.

Arrays are [index in the group, group], so every sum adds whole rows in one order. With nothing but IEEE arithmetic,
a block's bytes depend on neither the machine nor the blocks beside it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats

Bytes = NDArray[np.uint8]
# In Q4_K and Q5_K, a block has 8 groups of 32 codes, and each group has two six-bit factors.
_GROUP = 32
_GROUPS = 8
_TOP_FACTOR = 63
# How far below code 0 and above the top code a group's values are tried. That clips an extreme value.
_OVERSHOOTS = ((0.0, 0.0), (0.45, 0.0), (0.0, 0.45), (0.45, 0.45))
# In Q6_K, a block has 16 groups of 16 codes from -32 to 31. These are tried as the code of a group's peak.
_PEAK_CODES = (-32.0, -32.4, -31.6, -31.0, -30.4, -29.7)


def encode_q4_k(values: Floats) -> Bytes:
    """From [block, 256] to [block, 144]."""
    factors, codes = _with_minimum(values, 15)
    return _joined(*factors, _paired(codes, _GROUP))


def encode_q5_k(values: Floats) -> Bytes:
    """From [block, 256] to [block, 176]."""
    factors, codes = _with_minimum(values, 31)
    return _joined(*factors, _high_bits(codes, 1), _paired(codes, _GROUP))


def encode_q6_k(values: Floats) -> Bytes:
    """From [block, 256] to [block, 210]. A value is `step * code`, with the signed step of its group of 16."""
    x = np.ascontiguousarray(values.reshape(-1, 16).T)
    peaks = _peaks(x, 0)[0]
    best_steps, best_gains = np.zeros_like(peaks), np.zeros_like(peaks)
    for peak_code in _PEAK_CODES:
        codes = _signed_codes(x, peaks / peak_code, 32)
        weighted = (codes * x).sum(axis=0)
        steps = _ratio(weighted, np.square(codes, out=codes).sum(axis=0))
        better = (gains := steps * weighted) > best_gains
        best_steps, best_gains = np.where(better, steps, best_steps), np.where(better, gains, best_gains)
    steps = best_steps.reshape(-1, 16)
    exact = _peaks(steps, 1) / -128
    units = np.copysign(_rounded_up(np.abs(exact)), exact).astype("<f2")
    factors = _signed_codes(steps, units.astype(np.float32), 128)
    stored = (_signed_codes(x, (units * factors).ravel(), 32) + 32).astype(np.uint8).T.reshape(values.shape)
    return _joined(
        _paired(stored, 64), _high_bits(stored, 2), factors.astype(np.int8).view(np.uint8), units.view(np.uint8)
    )


def _peaks(x: Floats, axis: int) -> Floats:
    """The values of the largest magnitude, with their signs."""
    return np.take_along_axis(x, np.abs(x).argmax(axis=axis, keepdims=True), axis)


def _signed_codes(x: Floats, steps: Floats, half: int) -> Floats:
    codes = x * np.copysign(_ratio(np.float32(1), np.abs(steps)), steps)
    return np.clip(np.rint(codes, out=codes), -half, half - 1, out=codes)


def _joined(*parts: Bytes) -> Bytes:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _paired(codes: Bytes, run: int) -> Bytes:
    """The low four bits of `run` codes in low nibbles, and those of the next `run` in the high ones."""
    pairs = codes.reshape(len(codes), -1, 2, run)
    return np.asarray((pairs[:, :, 0] & 15) | (pairs[:, :, 1] << 4), np.uint8)


def _high_bits(codes: Bytes, bits: int) -> Bytes:
    """Every 32 bytes hold the high bits of 32 codes, then of the next 32 above those, and so on."""
    fields = (codes >> 4).reshape(len(codes), -1, 8 // bits, 32) << np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(fields, axis=2))


def _with_minimum(values: Floats, top: int) -> tuple[tuple[NDArray[Any], ...], Bytes]:
    """Each block's packed factors, and its codes. A value is `step * code - depth`, with those of its group."""
    x = np.ascontiguousarray(values.reshape(-1, _GROUP).T)
    steps, depths = _fit(x, top)
    step_units, step_factors = _shared_unit(steps)
    depth_units, depth_factors = _shared_unit(depths)
    # The codes are chosen for the steps and depths as they are stored, so they make up for some of that rounding.
    codes = _codes(x, (step_units * step_factors).ravel(), (depth_units * depth_factors).ravel(), top)
    factors = np.stack([step_factors, depth_factors], axis=1).astype(np.uint8)
    early, late = np.split(factors, 2, axis=2)
    parts = (
        step_units.view(np.uint8),
        depth_units.view(np.uint8),
        early | (late >> 4 << 6),
        (late[:, 0] & 15) | (late[:, 1] << 4),
    )
    return parts, codes.astype(np.uint8).T.reshape(values.shape)


def _fit(x: Floats, top: int) -> tuple[Floats, Floats]:
    """Each group's step and depth: the best of the trials' least-squares fits."""
    # A depth cannot be negative, so code 0 never stands above zero.
    low = np.minimum(x.min(axis=0), 0)
    extent, total = x.max(axis=0) - low, x.sum(axis=0)
    best_steps, best_depths, best_gains = extent / top, -low, np.full_like(low, -np.inf)
    for below, above in _OVERSHOOTS:
        steps = extent / (top + above + below)
        codes = _codes(x, steps, -below * steps - low, top)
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


def _codes(x: Floats, steps: Floats, depths: Floats, top: int) -> Floats:
    codes = x + depths
    codes *= _ratio(np.float32(1), steps)
    return np.clip(np.rint(codes, out=codes), 0, top, out=codes)


def _shared_unit(amounts: Floats) -> tuple[NDArray[np.float16], Floats]:
    """A block's eight steps or depths, as one f16 unit and 6-bit multiples of it."""
    amounts = amounts.reshape(-1, _GROUPS)
    units = _rounded_up(amounts.max(axis=1, keepdims=True) / _TOP_FACTOR)
    return units, np.clip(np.rint(_ratio(amounts, units.astype(np.float32))), 0, _TOP_FACTOR)


def _rounded_up(exact: Floats) -> NDArray[np.float16]:
    """Tiny units are subnormal and coarse. One that was rounded down would put the largest amount out of reach."""
    units = exact.astype("<f2")
    return np.where(units < exact, np.nextafter(units, np.float16(np.inf)), units)


def _ratio(above: Floats | np.float32, below: Floats) -> Floats:
    """A division that gives zero where `below` is too small, as in a group of equal values."""
    shape = np.broadcast_shapes(above.shape, below.shape)
    return np.divide(above, below, out=np.zeros(shape, np.float32), where=below > np.finfo(np.float32).tiny)
