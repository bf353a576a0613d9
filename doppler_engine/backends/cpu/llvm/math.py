"""exp, sigmoid and softcap from plain arithmetic. They are accurate to a few ulp, and propagate NaN."""

import math

from doppler_engine.backends.cpu.llvm.code import F32, I32, Number, fma

_LIMIT = 88  # exp(-88) comes out as exactly 0
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the lowest bits
_LN_2_HIGH = 0.693359375  # so short that its multiples are exact
_TERMS = 7


def _exp_parts(x: Number) -> tuple[Number, Number]:
    """exp(x) is power * (1 + rest)."""
    x = x.at_least(-_LIMIT).at_most(_LIMIT)
    rounded = fma(x, math.log2(math.e), _ROUNDER)
    doublings = rounded - _ROUNDER
    small = fma(doublings, _LN_2_HIGH - math.log(2), fma(doublings, -_LN_2_HIGH, x))
    series = fma(small, 1 / math.factorial(_TERMS), 1 / math.factorial(_TERMS - 1))
    for term in range(_TERMS - 2, 0, -1):
        series = fma(series, small, 1 / math.factorial(term))
    return ((rounded.cast("bitcast", I32) + 127) << 23).cast("bitcast", F32), series * small


def exp(x: Number) -> Number:
    power, rest = _exp_parts(x)
    return fma(power, rest, power)


def times_sigmoid(x: Number, z: Number) -> Number:
    return x / (exp(z * -1) + 1)


def soft_cap(x: Number, cap: Number) -> Number:
    power, rest = _exp_parts((x + x) / cap)
    less_one = fma(power, rest, power - 1)
    return less_one / (less_one + 2) * cap
