"""RoPE's settings, scaling methods and table. Angles are computed in float64, which late positions need."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.backends.arithmetic import cos_and_sin, ln, power
from doppler_engine.errors import InputError
from doppler_engine.graph.parts import RopeTable

_LARGEST = 1e30  # a context times this is still finite

# Far above any real model. The frequencies are found before a tensor could contradict a damaged setting.
_WIDEST_HEAD = 4096
_CACHED_POSITIONS = 512  # whose angles stay in the processor's cache through their series


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    amplitude: float
    context: int
    is_interleaved: bool

    def rotation(self, positions: int) -> RopeTable:
        table = np.empty((positions, len(self.frequencies), 2), np.float32)
        for first in range(0, positions, _CACHED_POSITIONS):
            angles = np.outer(np.arange(first, min(first + _CACHED_POSITIONS, positions)), self.frequencies)
            table[first : first + len(angles)] = np.stack(cos_and_sin(angles), axis=-1) * self.amplitude
        return RopeTable(table, self.is_interleaved)


class _Frequencies(NamedTuple):
    frequencies: NDArray[np.float64]
    amplitude: float
    context: int


class _Parameters:
    """RoPE's parameters. It tracks unread ones, so that a parameter which no formula uses is noticed."""

    def __init__(self, given: Mapping[str, Any], is_long: bool = False) -> None:
        self.is_long = is_long
        self.unread = {key: value for key, value in given.items() if value is not None}

    def number(self, key: str, absent: float | None = None) -> float:
        """`absent` is the value that Transformers takes; without one, the parameter is required."""
        value = self.unread.pop(key, absent)
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST or (value == 0 and absent != 0):
            raise InputError(f"config.json: RoPE's {key} must be a positive number up to {_LARGEST:g}, not {value!r}")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.unread.pop(key, None)
        if not isinstance(values, list) or len(values) != count:
            raise InputError(f"config.json: RoPE's {key} must be a list of {count} numbers")
        return [_Parameters({key: value}).number(key) for value in values]


def read_rope(
    parameters: Any,
    theta: float,
    fraction: float,
    is_interleaved: bool,
    head_dim: int,
    context: int,
    ignored: Collection[str],
    factors: str = "short",
) -> RopeSpec:
    """`parameters` is config.json's object or None. It may override `theta` and the rotated `fraction` of a head.

    `factors` chooses between LongRoPE's two lists.
    """
    if not isinstance(parameters, dict | None):
        raise InputError(f"config.json: RoPE's settings must be an object, not {parameters!r}")
    if head_dim > _WIDEST_HEAD:
        raise InputError(f"config.json implies heads of {head_dim:,} elements; the most is {_WIDEST_HEAD:,}")
    given = _Parameters(parameters or {}, factors == "long")
    old_spelling = given.unread.pop("type", "default")
    kind = str(given.unread.pop("rope_type", old_spelling))
    if kind not in _SCALINGS:
        raise InputError(f"config.json: RoPE scaling {kind!r} is not supported; supported: {', '.join(_SCALINGS)}")
    # The proportional kind pairs the whole head's elements, and reads the fraction for itself.
    stated = 1 if kind == "proportional" else given.number("partial_rotary_factor", fraction)
    width = int(head_dim * stated)
    if (stated != 1 and fraction == 1) or not 0 < width <= head_dim or width % 2:
        raise InputError(
            f"config.json: this family cannot turn {width} of a head's {head_dim} elements; see partial_rotary_factor"
        )
    # mRoPE gives sections of the pairs a token's time, row and column. In text the three are equal.
    for key in ("mrope_section", "mrope_interleaved"):
        given.unread.pop(key, None)
    if (theta := given.number("rope_theta", theta)) <= 1:
        raise InputError(f"config.json: rope_theta must be above 1, not {theta}")
    plain = np.array([power(theta, -element / width) for element in range(0, width, 2)])
    scaled = _SCALINGS[kind](_Frequencies(plain, 1.0, context), theta, given)
    if unknown := ", ".join(key for key in given.unread if key not in ignored):
        raise InputError(f"config.json: RoPE of type {kind} does not understand {unknown}; see model.ignore_settings")
    return RopeSpec(tuple(scaled.frequencies.tolist()), scaled.amplitude, scaled.context, is_interleaved)


def _divisors(plain: _Frequencies, theta: float, parameters: _Parameters) -> _Frequencies:
    """A divisor for each frequency: the form in which GGUF keeps Llama 3's scaling."""
    return _Frequencies(plain.frequencies / parameters.numbers("divisors", len(plain.frequencies)), 1.0, plain.context)


def _longrope(plain: _Frequencies, theta: float, parameters: _Parameters) -> _Frequencies:
    """Transformers switches lists as a sequence grows, which would make a token depend on what follows it."""
    short, long = (parameters.numbers(key, len(plain.frequencies)) for key in ("short_factor", "long_factor"))
    trained = parameters.number("original_max_position_embeddings", plain.context)
    factor = parameters.number("factor", plain.context / trained)
    implied = math.sqrt(1 + ln(factor) / ln(trained)) if min(factor, trained) > 1 else 1.0
    divisors, context = (long, plain.context) if parameters.is_long else (short, min(plain.context, int(trained)))
    return _Frequencies(plain.frequencies / divisors, parameters.number("attention_factor", implied), context)


def _proportional(plain: _Frequencies, theta: float, parameters: _Parameters) -> _Frequencies:
    """Only the fastest pairs turn."""
    pairs = len(plain.frequencies)
    turns = np.arange(pairs) < int(parameters.number("partial_rotary_factor", 1) * pairs)
    return _Frequencies(plain.frequencies * turns / parameters.number("factor", 1), 1.0, plain.context)


def _linear(plain: _Frequencies, theta: float, parameters: _Parameters) -> _Frequencies:
    factor = parameters.number("factor")
    return _Frequencies(plain.frequencies / factor, 1.0, int(plain.context * factor))


def _llama3(plain: _Frequencies, theta: float, parameters: _Parameters) -> _Frequencies:
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    rotations = parameters.number("original_max_position_embeddings", plain.context) * plain.frequencies / math.tau
    kept = np.clip((rotations - low) / (high - low), 0, 1) if high > low else 1.0 * (rotations >= low)
    return _Frequencies(_blend(plain, parameters.number("factor"), kept), 1.0, plain.context)


def _yarn(plain: _Frequencies, theta: float, parameters: _Parameters) -> _Frequencies:
    trained = parameters.number("original_max_position_embeddings", plain.context)
    factor = parameters.number("factor", plain.context / trained)
    pairs = len(plain.frequencies)

    def pair_with(rotations: float) -> float:
        return pairs * ln(trained / (rotations * math.tau)) / ln(theta)

    first = pair_with(parameters.number("beta_fast", 32))
    last = pair_with(parameters.number("beta_slow", 1))
    if parameters.unread.pop("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * ln(max(factor, 1))

    numerator, denominator = parameters.number("mscale", 0), parameters.number("mscale_all_dim", 0)
    implied = growth(numerator) / growth(denominator) if numerator and denominator else growth(1)
    for key in ("attn_factor", "extrapolation_factor"):  # from YaRN's own code; Transformers ignores them
        parameters.unread.pop(key, None)
    amplitude = parameters.number("attention_factor", implied)
    return _Frequencies(_blend(plain, factor, kept), amplitude, max(plain.context, int(trained * factor)))


def _blend(plain: _Frequencies, factor: float, kept: NDArray[Any]) -> NDArray[np.float64]:
    """Interpolates each frequency between itself, where `kept` is 1, and itself over `factor`."""
    return np.asarray(plain.frequencies * (kept + (1 - kept) / factor), np.float64)


_SCALINGS: dict[str, Callable[[_Frequencies, float, _Parameters], _Frequencies]] = {
    "default": lambda plain, theta, parameters: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divisors": _divisors,
}
