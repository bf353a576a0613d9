"""What `doppler sweep` shows while it runs, and at the end."""

import shlex
import sys
from collections import Counter
from contextlib import suppress
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from doppler_engine.config.sweep import SweepPlan
from doppler_engine.config.sweep_space import Point
from doppler_engine.errors import InputError
from doppler_engine.experiments.comparison import rank_sweep
from doppler_engine.experiments.diff import shown
from doppler_engine.experiments.question_table import CompareOptions
from doppler_engine.experiments.sweep.record import SummaryRow, SweepRecord, SweepWatcher
from doppler_engine.experiments.sweep.sweep import best_row
from doppler_engine.tasks.task import task_class

_HEADLINES_SHOWN = 3


def _spelt(values: Point) -> str:
    return " ".join(f"{key}={_whole(value)}" for key, value in values.items())


def _whole(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else shown(value)


def list_jobs(plan: SweepPlan) -> None:
    sweeper = plan.settings.sweeper
    if sweeper.name == "grid":
        for number, (values, _) in enumerate(plan.jobs):
            print(f"{number}: {_spelt(values)}")
        return
    print(f"{sweeper.trials} trials to {sweeper.direction} {sweeper.metric}, over:")
    for dimension in plan.space.dimensions:
        print(f"  {', '.join(dimension.keys)}: {dimension.interval or shown(dimension.steps)}")


class SweepDisplay(SweepWatcher):
    def __init__(self) -> None:
        columns = ("jobs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
        # A job can take far longer than the 30 seconds over which rich would estimate.
        self._progress = Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
            speed_estimate_period=1e9,
        )
        self._done = self._skipped = 0

    def started(self, sweep: SweepRecord, units: int) -> None:
        self._sweep, self._units = sweep, units
        print(f"sweep folder: {sweep.path}", file=sys.stderr)
        self._bar = self._progress.add_task("", total=units)
        self._progress.start()

    def skipped(self, units: int) -> None:
        self._skipped += units
        self._progress.update(self._bar, total=self._units - self._skipped)

    def ended(self, unit: str, error: str | None) -> None:
        self._done += 1
        self._progress.advance(self._bar)
        number, _, shard = unit.partition("-")
        name = f"job {number}{f', shard {shard}' if shard else ''} ({_spelt(self._sweep.jobs[int(number)].values)})"
        outcome = f"failed: {error}" if error else "done"
        print(f"[{self._done + self._skipped}/{self._units}] {name} {outcome}", file=sys.stderr)

    def summarise(self, rows: list[SummaryRow]) -> None:
        sweeper = self._sweep.settings.sweeper
        headlines = [name for job in self._sweep.jobs for name in task_class(job.config).headlines]
        wanted = dict.fromkeys([*([sweeper.metric] if sweeper.name == "optuna" else []), *headlines])
        metrics = [name for name in wanted if any(row.get(name) is not None for row in rows)][:_HEADLINES_SHOWN]
        columns = ["job", "status", *self._sweep.space.keys, *metrics]
        table = Table(*(Column(Text(name)) for name in columns), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(_cell(row.get(name, ""))) for name in columns))
        Console(width=None if sys.stdout.isatty() else 1000).print(table)
        if best := best_row(self._sweep, rows):
            print(f"best: job {best['job']} ({_spelt(self._sweep.jobs[best['job']].values)})")
        counts = [f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items()]
        earlier = f" ({self._skipped // self._sweep.settings.sweep.shards} from before)" if self._skipped else ""
        print(f"{', '.join(counts)}{earlier}; see {self._sweep.path / 'summary.csv'}", file=sys.stderr)
        with suppress(InputError):  # its jobs cannot be compared, and `doppler compare` says why
            if len((ranking := rank_sweep(self._sweep, CompareOptions(), rows)).standings) > 1:
                print(ranking.verdict, file=sys.stderr)

    def summarise_detached(self, rows: list[SummaryRow]) -> None:
        complete, folder = sum(row["status"] == "complete" for row in rows), shlex.quote(str(self._sweep.path))
        print(f"{complete} of {len(rows)} complete; collect the rest: doppler sweep --resume {folder}", file=sys.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


def _cell(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else _whole(value)
