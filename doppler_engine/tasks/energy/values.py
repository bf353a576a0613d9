"""Initial states and targets."""

import numpy as np
from numpy.typing import NDArray

from doppler_engine.tasks.energy.config import RandomValuesConfig, Values

Doubles = NDArray[np.float64]

# The first draw of each. A target is half the stream's period away, so it does not depend on the initial state.
INITIAL_DRAWS, TARGET_DRAWS = 0, 2**31
_INCREMENT = 0x6D2B79F5
_LEAST_DRAW = 1e-6  # under the logarithm


def mulberry32(seed: int, first: int, count: int) -> Doubles:
    """Draws in [0, 1). The generator's state only counts, so all are computed at once."""
    start = (seed % 2**32 or _INCREMENT) + (first + 1) * _INCREMENT
    bits = np.arange(count, dtype=np.uint32) * np.uint32(_INCREMENT) + np.uint32(start % 2**32)
    bits = (bits ^ (bits >> 15)) * (bits | 1)
    bits ^= bits + (bits ^ (bits >> 7)) * (bits | 61)
    return np.asarray((bits ^ (bits >> 14)) / 2**32, np.float64)


def values_of(values: Values, cells: int, seed: int, first_draw: int) -> Doubles:
    """In row-major order."""
    if not isinstance(values, RandomValuesConfig):
        return np.zeros(cells) if values == "zeros" else np.array(values, np.float64)
    if values.distribution == "uniform":
        return (2 * mulberry32(seed, first_draw, cells) - 1) * values.scale
    radius, angle = mulberry32(seed, first_draw, 2 * cells).reshape(cells, 2).T
    return np.asarray(values.scale * np.sqrt(-2 * np.log(radius.clip(min=_LEAST_DRAW))) * np.cos(2 * np.pi * angle))
