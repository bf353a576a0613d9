"""The functions of backends/arithmetic.py, and its order of a dot product. All let a NaN through."""

from collections.abc import Callable

from doppler_engine.backends import arithmetic
from doppler_engine.backends.arithmetic import CHUNK, LN_2, LN_2_HIGH, LOG2_E, ROUNDER
from doppler_engine.backends.cpu.llvm.code import F32, I32, Code, Number, Operand, Variable, fma


def _bits(x: Number) -> Number:
    return x.cast("bitcast", I32)


def _from_bits(bits: Number) -> Number:
    return bits.cast("bitcast", F32)


def _series(terms: tuple[float, ...], x: Number) -> Number:
    total = fma(x, terms[0], terms[1])
    for term in terms[2:]:
        total = fma(total, x, term)
    return total


def reciprocal(x: Number) -> Number:
    y = _from_bits(-_bits(x) + arithmetic.RECIPROCAL_SEED)
    for _ in range(3):
        y = fma(y, fma(-x, y, 1), y)
    return y


def inverse_root(x: Number) -> Number:
    y, half = _from_bits(-(_bits(x) >> 1) + arithmetic.INVERSE_ROOT_SEED), x * 0.5
    for _ in range(3):
        y = fma(y, fma(-(half * y), y, 0.5), y)
    return y


def power_of_two(whole: Number) -> Number:
    return _from_bits((_bits(whole.at_least(-127) + ROUNDER) + 127) << 23)


def _exp_parts(x: Number) -> tuple[Number, Number]:
    whole = fma(x, LOG2_E, ROUNDER) - ROUNDER
    small = fma(whole, LN_2_HIGH - LN_2, fma(whole, -LN_2_HIGH, x))
    return power_of_two(whole), _series(arithmetic.EXP_TERMS, small) * small


def exp(x: Number) -> Number:
    power, rest = _exp_parts(x.at_least(-88).at_most(80))
    return fma(power, rest, power)


def exp2(x: Number) -> Number:
    whole = (held := x.at_least(-127)) + ROUNDER - ROUNDER
    power, small = power_of_two(whole), (held - whole) * LN_2
    return fma(power, _series(arithmetic.EXP_TERMS, small) * small, power)


def _log_of_one_plus(x: Number) -> Number:
    z = x * reciprocal(x + 2)
    return (z + z) * _series(arithmetic.ATANH_TERMS, z * z)


def log(x: Number) -> Number:
    exponent = (_bits(x) - arithmetic.HALF_ROOT_2_BITS) >> 23
    near_one, whole = _log_of_one_plus(_from_bits(_bits(x) - (exponent << 23)) - 1), exponent.cast("sitofp", F32)
    return fma(whole, LN_2_HIGH, fma(whole, LN_2 - LN_2_HIGH, near_one))


def softplus(x: Number) -> Number:
    return x.at_least(0) + _log_of_one_plus(exp(x.at_most(-x)))


def times_sigmoid(x: Number, z: Number) -> Number:
    return x * reciprocal(exp(-z) + 1)


def soft_cap(x: Number, cap: float) -> Number:
    power, rest = _exp_parts((x * (2 / cap)).at_least(-40).at_most(40))
    less_one = fma(power, rest, power - 1)
    return less_one * reciprocal(less_one + 2) * cap


def silu(x: Number) -> Number:
    return times_sigmoid(x, x)


def gelu(x: Number) -> Number:
    held = x.at_least(-15).at_most(15)
    return times_sigmoid(x, held * fma(held * held, arithmetic.GELU_CUBIC, arithmetic.GELU_LINEAR))


def normal_cdf(x: Number) -> Number:
    t = reciprocal(fma(held := x.at_least(-x).at_most(15), 0.25, 1))
    tail = _series(arithmetic.TAIL_TERMS, t) * t * exp(held * held * -0.5)
    return x.compare("<", 0).choose(tail, -tail + 1)


def exact_gelu(x: Number) -> Number:
    return x * normal_cdf(x)


def sigmoid(x: Number) -> Number:
    return reciprocal(exp(-x) + 1)


ACTIVATIONS = {function.__name__: function for function in (silu, gelu, exact_gelu, sigmoid)}


def dot(code: Code, width: int, factors: Callable[[Number], tuple[Number, Operand]]) -> Number:
    total, lanes = Variable(code.floats(0, 1)), arithmetic.lanes(width)
    for lane in code.range(0, lanes, 1):
        chain = Variable(code.floats(0, 1))
        for first in code.range(lane * CHUNK, width, lanes * CHUNK):
            for column in code.range(first, (first + CHUNK).at_most(width), 1):
                chain.now = fma(*factors(column), chain.now)
        total.now += chain.now
    return total.now
