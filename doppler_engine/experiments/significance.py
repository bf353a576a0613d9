"""Is a difference beyond noise? Paired tests over questions, and the correction for making many of them."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.tasks.intervals import ALPHA, Estimate, Interval, beta_cdf, estimate_of, t_quantile

POWER = 0.8
RESAMPLES = 19_999
_SEED = 0
_MOST_ENUMERATED = 16
_ROUNDING = 1e-12
_SIGNS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1

Doubles = NDArray[np.float64]
Clusters = NDArray[np.intp] | None  # each question's, numbered from 0 with no gaps


class PerQuestion(NamedTuple):
    """A metric's value on each question. The weights' mean is 1, and only a mean over tokens has unequal ones."""

    values: Doubles
    weights: Doubles

    def estimate(self, clusters: Clusters, *, is_share: bool) -> Estimate:
        totals, sizes = _by_unit(self.values * self.weights, clusters), _by_unit(self.weights, clusters)
        return estimate_of(*_ratio(totals, sizes), len(self.values), len(totals), is_share=is_share)


class PairedTest(NamedTuple):
    difference: float
    interval: Interval | None
    p_value: float
    name: str
    detectable: float | None  # the true difference that it finds 4 times in 5; None if there are too few questions


def paired_test(a: PerQuestion, b: PerQuestion, clusters: Clusters, *, is_share: bool, tests: int = 1) -> PairedTest:
    """Of B minus A. `tests` is the size of its family, which bears only on `detectable`."""
    gaps = _by_unit(b.values * b.weights - a.values * a.weights, clusters)
    sizes = _by_unit((a.weights + b.weights) / 2, clusters)
    gaps[np.abs(gaps) < _ROUNDING] = 0
    difference = math.fsum(gaps) / math.fsum(sizes)
    if clusters is None and is_share and np.isin([a.values, b.values], (0, 1)).all():
        name, p_value = "exact McNemar", mcnemar(int((gaps > 0).sum()), int((gaps < 0).sum()))
    else:
        name, p_value = "paired permutation", sign_flip(gaps)

    units, level, step = len(gaps), 1 - ALPHA / tests / 2, 0.0
    if is_share:
        # Bonett and Price's made-up win and loss, without which no flips would give 0 +/- 0.
        step = float(np.abs(gaps).max() or sizes.mean())
        gaps, sizes = np.append(gaps, (step, -step)), np.append(sizes, [sizes.mean()] * 2)
    centre, stderr = _ratio(gaps, sizes)
    if stderr is None:
        return PairedTest(difference, None, p_value, name, None)
    margin, most = t_quantile(1 - ALPHA / 2, len(gaps) - 1) * stderr, 1.0 if is_share else math.inf
    interval = max(centre - margin, -most), min(centre + margin, most)
    # A true difference brings flips of its own, so their noise is a floor, however few were seen.
    floor = (NormalDist().inv_cdf(level) + NormalDist().inv_cdf(POWER)) ** 2 * step / len(a.values)
    detectable = max(floor, (t_quantile(level, len(gaps) - 1) + t_quantile(POWER, len(gaps) - 1)) * stderr)
    is_enough = 0.5**units < 1 - level and detectable <= most
    return PairedTest(difference, interval, p_value, name, detectable if is_enough else None)


def _by_unit(values: Doubles, clusters: Clusters) -> Doubles:
    return values if clusters is None else np.bincount(clusters, values).astype(np.float64)


def _ratio(totals: Doubles, sizes: Doubles) -> tuple[float, float | None]:
    """With its standard error."""
    size, units = math.fsum(sizes), len(totals)
    mean = math.fsum(totals) / size
    squares = math.fsum((totals - mean * sizes) ** 2)
    return mean, math.sqrt(squares * units / (units - 1)) / size if units > 1 else None


def mcnemar(wins: int, losses: int) -> float:
    fewer, more = sorted((wins, losses))
    return 1.0 if more - fewer <= 1 else 2 * beta_cdf(0.5, more, fewer + 1)


def sign_flip(gaps: Doubles) -> float:
    """The chance of a sum this far from 0, were each gap's sign a coin toss. It is exact for a few gaps."""
    sizes = np.sort(np.abs(gaps[gaps != 0]))
    if (observed := abs(math.fsum(gaps)) - _ROUNDING * math.fsum(sizes)) <= 0:
        return 1.0
    # Resampling cannot give less than 1 / RESAMPLES, which a large family needs. Hoeffding's bound is never too low.
    if (
        len(sizes) > _MOST_ENUMERATED
        and (bound := 2 * math.exp(-(observed**2) / math.fsum(sizes**2) / 2)) < 1 / RESAMPLES
    ):
        return bound
    eights = np.pad(sizes, (0, -len(sizes) % 8)).reshape(-1, 8)
    tables = ((_SIGNS_OF_BYTE * eight).sum(axis=1) for eight in eights)
    if len(sizes) <= _MOST_ENUMERATED:
        every = np.zeros(1)
        for table in tables:
            every = np.add.outer(every, table).ravel()
        return float((np.abs(every) >= observed).mean())
    sums, bits = np.zeros(RESAMPLES), np.random.PCG64(_SEED)  # whose raw stream NumPy promises to keep
    for table in tables:
        sums += table[bits.random_raw(RESAMPLES // 8 + 1).astype("<u8").view(np.uint8)[:RESAMPLES]]
    return (1 + int((np.abs(sums) >= observed).sum())) / (1 + RESAMPLES)


def holm(p_values: Sequence[float], tests: int) -> list[float]:
    """Adjusted for a family of so many tests. Those of them that were not made count as p = 1."""
    adjusted, highest = list(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = max(highest, min(1.0, (tests - place) * p_values[index]))
    return adjusted


def against_best(
    best: PerQuestion, others: Sequence[PerQuestion], clusters: Clusters, *, is_share: bool
) -> list[PairedTest]:
    """Each minus the best, with Holm's p-values. Any could have come first, so the family is all pairs."""
    pairs = math.comb(len(others) + 1, 2)
    tests = [paired_test(best, other, clusters, is_share=is_share, tests=pairs) for other in others]
    adjusted = holm([test.p_value for test in tests], pairs)
    return [test._replace(p_value=p_value) for test, p_value in zip(tests, adjusted, strict=True)]
