"""Which fields are metrics, in what order and units they are shown, and their spread over seeds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from doppler_engine.experiments.report.values import TableRow, is_number, number_text, order

Described = Mapping[str, Mapping[str, str]]  # the schema of each metric
SEED = "seed"
_LEADING = (
    "accuracy",
    "accuracy_per_byte",
    "valid_rate",
    "kl_divergence",
    "top1_agreement",
    "perplexity",
    "mean_logprob",
    "tokens_per_sample",
    "stop_rate",
)
_COST_ENDINGS = ("_per_second", "_seconds", "_bytes", "_tokens", "samples")
_ERRORS = ("_stderr", "_low", "_high")
_NOT_METRICS = ("job", "format_version")


@dataclass(frozen=True)
class Metric:
    name: str
    description: str = ""

    @property
    def cost_rank(self) -> int:
        """0 for a figure of quality; then speeds, times, memory and counts."""
        return next((rank for rank, ending in enumerate(_COST_ENDINGS, start=1) if self.name.endswith(ending)), 0)

    @property
    def is_quality(self) -> bool:
        return self.cost_rank == 0

    @property
    def label(self) -> str:
        return f"{self.name} (MiB)" if self.name.endswith("_bytes") else self.name

    def value(self, row: TableRow) -> float | None:
        if not is_number(value := row.get(self.name)):
            return None
        return value / 2**20 if self.name.endswith("_bytes") else value

    def stderr(self, row: TableRow) -> float | None:
        return row.get(f"{self.name}_stderr")

    def text(self, row: TableRow) -> str:
        return "" if (value := self.value(row)) is None else number_text(value)

    def stderr_text(self, row: TableRow) -> str:
        return "" if (stderr := self.stderr(row)) is None else f"± {number_text(stderr, 2)}"


def has_errors(metrics: Iterable[Metric], rows: Sequence[TableRow]) -> bool:
    return any(metric.stderr(row) is not None for metric in metrics for row in rows)


def metrics_of(rows: Iterable[TableRow], keys: Sequence[str], described: Described) -> list[Metric]:
    """Those that have a number in some row, quality first."""
    numeric = dict.fromkeys(name for row in rows for name, value in row.items() if is_number(value))
    names = [*(name for name in _LEADING if name in numeric), *(name for name in numeric if name not in _LEADING)]
    shown = (name for name in names if name not in (*_NOT_METRICS, *keys) and not name.endswith(_ERRORS))
    metrics = [Metric(name, described.get(name, {}).get("description", "")) for name in shown]
    return sorted(metrics, key=lambda metric: metric.cost_rank)


@dataclass(frozen=True)
class PlotPoint:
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


def estimates(settings: Iterable[Sequence[TableRow]], metric: Metric, over_seeds: bool) -> list[PlotPoint]:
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
            found.append(PlotPoint(rows[0], fmean(means), error, len(means)))
    return found
