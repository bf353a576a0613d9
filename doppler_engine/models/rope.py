"""RoPE's settings in all their spellings, and its table. Angles are float64 on the host: late positions need that."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.errors import InputError
from doppler_engine.graph.ops import Rotation

SETTING_KEYS = ("rope_scaling", "rope_parameters")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray[np.float64]
    amplitude: float
    context: int

    def rotation(self, positions: int) -> Rotation:
        angles = np.outer(np.arange(positions), self.frequencies)
        table = np.empty((*angles.shape, 2), np.float32)
        table[..., 0] = np.cos(angles) * self.amplitude
        table[..., 1] = np.sin(angles) * self.amplitude
        return Rotation(table)


class _Parameters:
    """Remembers what was read, so that a parameter which no formula uses is noticed."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.unread = {key: value for key, value in given.items() if value is not None}

    def number(self, key: str, absent: float | None = None) -> float:
        """`absent` is the value that Transformers takes; without one, the parameter is required."""
        value = self.unread.pop(key, absent)
        if type(value) not in (int, float) or not math.isfinite(value) or value < 0 or (value == 0 and absent != 0):
            raise InputError(f"config.json: RoPE's {key} must be a positive number, not {value!r}")
        return float(value)


def read_rope(
    settings: Mapping[str, Any], theta: float, head_dim: int, context: int, ignored: Collection[str] = ()
) -> Rope:
    given: Any = next((settings[key] for key in SETTING_KEYS if settings.get(key)), {})
    if not isinstance(given, dict):
        raise InputError(f"config.json: RoPE's settings must be an object, not {given!r}")
    parameters = _Parameters(given)
    old_spelling = parameters.unread.pop("type", "default")
    kind = str(parameters.unread.pop("rope_type", old_spelling))
    if kind not in _SCALINGS:
        raise InputError(f"config.json: RoPE scaling {kind!r} is not supported; supported: {', '.join(_SCALINGS)}")
    if parameters.number("partial_rotary_factor", 1.0) != 1:
        raise InputError("config.json: a partial_rotary_factor other than 1 is not supported")
    theta = parameters.number("rope_theta", theta)
    plain = Rope(theta ** (-np.arange(0, head_dim, 2) / head_dim), 1.0, context)
    rope = _SCALINGS[kind](plain, theta, parameters)
    if unknown := ", ".join(key for key in parameters.unread if key not in ignored):
        raise InputError(f"config.json: RoPE of type {kind} does not understand {unknown}; see model.ignore_settings")
    return rope


def _linear(plain: Rope, theta: float, parameters: _Parameters) -> Rope:
    factor = parameters.number("factor")
    return Rope(plain.frequencies / factor, 1.0, int(plain.context * factor))


def _llama3(plain: Rope, theta: float, parameters: _Parameters) -> Rope:
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = parameters.number("original_max_position_embeddings", plain.context) * plain.frequencies / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    return Rope(_blend(plain, parameters.number("factor"), kept), 1.0, plain.context)


def _yarn(plain: Rope, theta: float, parameters: _Parameters) -> Rope:
    trained = parameters.number("original_max_position_embeddings", plain.context)
    factor = parameters.number("factor", plain.context / trained)
    pairs = len(plain.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau)) / math.log(theta)

    first, last = (
        pair_that_turns(parameters.number("beta_fast", 32)),
        pair_that_turns(parameters.number("beta_slow", 1)),
    )
    if parameters.unread.pop("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    numerator, denominator = parameters.number("mscale", 0), parameters.number("mscale_all_dim", 0)
    implied = growth(numerator) / growth(denominator) if numerator and denominator else growth(1)
    amplitude = parameters.number("attention_factor", implied)
    return Rope(_blend(plain, factor, kept), amplitude, max(plain.context, int(trained * factor)))


def _blend(plain: Rope, factor: float, kept: NDArray[Any]) -> NDArray[np.float64]:
    """Each frequency between itself, where `kept` is 1, and itself over `factor`."""
    return np.asarray(plain.frequencies * (kept + (1 - kept) / factor), np.float64)


_SCALINGS: dict[str, Callable[[Rope, float, _Parameters], Rope]] = {
    "default": lambda plain, theta, parameters: plain,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
