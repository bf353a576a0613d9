"""Which fields are metrics, in what order and units they are shown, and their intervals."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from doppler_engine.experiments.values import SEED, TableRow, grouped, is_number, number_text

Described = Mapping[str, Mapping[str, str]]  # the schema of each metric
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
_COST_ENDINGS = ("_per_second", "_seconds", "_bytes", "_tokens", "samples", "questions", "parkings")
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

    def interval(self, row: TableRow) -> tuple[float, float] | None:
        low, high = row.get(f"{self.name}_low"), row.get(f"{self.name}_high")
        return (low, high) if is_number(low) and is_number(high) else None

    def text(self, row: TableRow) -> str:
        return "" if (value := self.value(row)) is None else number_text(value)

    def interval_text(self, row: TableRow) -> str:
        return " to ".join(number_text(end, 3) for end in self.interval(row) or ())


def has_intervals(metrics: Iterable[Metric], rows: Sequence[TableRow]) -> bool:
    return any(metric.interval(row) for metric in metrics for row in rows)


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
    interval: tuple[float, float] | None
    jobs: list[int]

    @property
    def low(self) -> float:
        return self.interval[0] if self.interval else self.mean

    @property
    def high(self) -> float:
        return self.interval[1] if self.interval else self.mean


def plot_points(settings: Iterable[Sequence[TableRow]], metric: Metric) -> list[PlotPoint]:
    """Each is the mean over its seeds, and so are its interval's ends: a second seed asks no new question."""
    found = []
    for rows in settings:
        measured = [row for row in rows if metric.value(row) is not None]
        # A search may repeat a job, which must not count as a second seed.
        if seeds := grouped(measured, [SEED]):
            mean = fmean(fmean(metric.value(row) or 0 for row in repeats) for repeats in seeds)
            ends = [interval for repeats in seeds if (interval := metric.interval(repeats[0]))]
            interval = (fmean(low for low, _ in ends), fmean(high for _, high in ends)) if ends else None
            jobs = [job for row in measured for job in row.get("jobs", [row["job"]])]
            found.append(PlotPoint(rows[0], mean, interval if len(ends) == len(seeds) else None, jobs))
    return found
