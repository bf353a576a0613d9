"""A metric's mean and spread at each setting. Only jobs that differ in nothing but the seed are pooled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from doppler_engine.experiments.report.metrics import Metric
from doppler_engine.experiments.report.values import TableRow, order

SEED = "seed"


@dataclass(frozen=True)
class Estimate:
    setting: TableRow
    mean: float
    error: float | None
    seeds: int

    @property
    def low(self) -> float:
        return self.mean - (self.error or 0)

    @property
    def high(self) -> float:
        return self.mean + (self.error or 0)


def grouped(rows: Iterable[TableRow], keys: Sequence[str]) -> list[list[TableRow]]:
    """The rows that agree on `keys`, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(order(row.get(key)) for key in keys)].append(row)
    return list(groups.values())


def estimates(settings: Iterable[Sequence[TableRow]], metric: Metric, over_seeds: bool) -> list[Estimate]:
    """The error is the standard deviation over seeds or, unless `over_seeds`, the job's own standard error."""
    found = []
    for rows in settings:
        # A search may repeat a job, which must not count as a second seed.
        by_seed = defaultdict(list)
        for row in rows:
            if (value := metric.value(row)) is not None:
                by_seed[row.get(SEED)].append(value)
        if means := [fmean(repeats) for repeats in by_seed.values()]:
            deviation = stdev(means) if len(means) > 1 else None
            error = deviation if over_seeds else metric.stderr(rows[0])
            found.append(Estimate(rows[0], fmean(means), error, len(means)))
    return found
