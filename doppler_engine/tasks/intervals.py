"""95% intervals of means and shares. The unit is the question, or its cluster."""

import math
from collections.abc import Hashable
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

ALPHA = 0.05
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)

Interval = tuple[float, float]


class Estimate(NamedTuple):
    """With one question or one cluster there is no `stderr`, and only a share has an `interval`."""

    mean: float
    stderr: float | None
    interval: Interval | None

    def metrics(self, name: str) -> dict[str, float | None]:
        """As metrics.json holds it."""
        low, high = self.interval or (None, None)
        return {name: self.mean, f"{name}_stderr": self.stderr, f"{name}_low": low, f"{name}_high": high}


class Mean:
    """A running mean over questions. It holds two numbers for each cluster, and nothing for a question without one."""

    def __init__(self, *, is_share: bool) -> None:
        self._is_share = is_share
        self._questions = 0
        self._sums = _RatioSums()
        self._clusters: dict[Hashable, tuple[float, float]] = {}

    def add(self, value: float, cluster: Hashable = None, weight: float = 1) -> None:
        """`value` is a question's mean over its samples. For a mean over tokens, `weight` is their number."""
        self._questions += 1
        if cluster is None:
            self._sums = self._sums.plus(value * weight, weight)
        else:
            total, size = self._clusters.get(cluster, (0.0, 0.0))
            self._clusters[cluster] = total + value * weight, size + weight

    def estimate(self) -> Estimate:
        sums = self._sums
        for total, size in self._clusters.values():
            sums = sums.plus(total, size)
        mean = sums.total / sums.weight
        return estimate_of(mean, sums.stderr(), self._questions, sums.units, is_share=self._is_share)


class _RatioSums(NamedTuple):
    """Welford's sums of squares and products, for the ratio of two sums over independent units."""

    units: int = 0
    total: float = 0.0
    weight: float = 0.0
    total_squares: float = 0.0
    weight_squares: float = 0.0
    products: float = 0.0

    def plus(self, total: float, weight: float) -> "_RatioSums":
        units = self.units
        total_gap, weight_gap = (total - self.total / units, weight - self.weight / units) if units else (0.0, 0.0)
        factor = units / (units + 1)
        return _RatioSums(
            units + 1,
            self.total + total,
            self.weight + weight,
            self.total_squares + factor * total_gap**2,
            self.weight_squares + factor * weight_gap**2,
            self.products + factor * total_gap * weight_gap,
        )

    def stderr(self) -> float | None:
        if self.units < 2:
            return None
        mean = self.total / self.weight
        squares = self.total_squares - 2 * mean * self.products + mean**2 * self.weight_squares
        return math.sqrt(max(squares, 0) * self.units / (self.units - 1)) / self.weight


def estimate_of(mean: float, stderr: float | None, questions: int, units: int, *, is_share: bool) -> Estimate:
    """`units` are the independent ones: clusters, or else questions."""
    if is_share:
        return Estimate(mean, stderr, wilson(mean, _effective_count(mean, stderr, questions, units)))
    if stderr is None:
        return Estimate(mean, None, None)
    margin = t_quantile(1 - ALPHA / 2, units - 1) * stderr
    return Estimate(mean, stderr, (mean - margin, mean + margin))


def _effective_count(share: float, stderr: float | None, questions: int, clusters: int) -> float:
    """How many independent questions the clustered ones are worth, after Korn and Graubard."""
    if clusters == questions or stderr is None or not 0 < share < 1:
        return clusters
    count = min(questions, share * (1 - share) / stderr**2) if stderr else questions
    return count * (t_quantile(1 - ALPHA / 2, questions - 1) / t_quantile(1 - ALPHA / 2, clusters - 1)) ** 2


def wilson(share: float, count: float) -> Interval:
    share = min(max(share, 0), 1)  # a mean of means may be a rounding error outside
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return 0.0 if share == 0 else centre - margin, 1.0 if share == 1 else centre + margin


@cache
def t_quantile(level: float, freedom: int) -> float:
    """Of Student's distribution, for a level above a half."""
    low, high = 0.0, math.pi / 2  # the quantile is sqrt(freedom) tan(angle)
    for _ in range(60):
        angle = (low + high) / 2
        is_below = beta_cdf(math.cos(angle) ** 2, freedom / 2, 0.5) / 2 > 1 - level
        low, high = (angle, high) if is_below else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def beta_cdf(x: float, a: float, b: float) -> float:
    """The regularized incomplete beta function, by its continued fraction (DLMF 8.17.22)."""
    if not 0 < x < 1:
        return float(x >= 1)
    if x > (a + 1) / (a + b + 2):
        return 1 - beta_cdf(1 - x, b, a)
    fraction = 1.0
    for m in range(50 + 2 * math.isqrt(int(a + b)), -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
