"""A sweep's life: its jobs are listed or proposed by Optuna, frozen, run, and resumed."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.adapters.sources import pinned_source
from doppler_engine.artifacts.sources import is_hub_id, locate
from doppler_engine.config import sections
from doppler_engine.config.load import Source
from doppler_engine.config.root import Config
from doppler_engine.config.sweep import SweepPlan, load_sweep
from doppler_engine.config.sweep_space import Dimension, Point
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import ConfigError, InputError, RunError
from doppler_engine.experiments.store import StoredRun, locked, locked_empty, output_path
from doppler_engine.experiments.sweep import hydra_plugins
from doppler_engine.experiments.sweep.hydra_plugins import require_plugins
from doppler_engine.experiments.sweep.jobs import JobRunner
from doppler_engine.experiments.sweep.record import (
    Job,
    SummaryRow,
    SweepRecord,
    SweepWatcher,
    require_sweep,
    summary_row,
    write_summary,
)
from doppler_engine.experiments.sweep.worker import process_models
from doppler_engine.storage import writing
from doppler_engine.tasks.registry import TASKS, check_input


class Freezer:
    """The device is left to the worker, which may be on another machine."""

    def __init__(self, date: str) -> None:
        self._date = date
        self._commit, self._source = cache(_commit), cache(_source)

    def job(self, number: int, values: Point, config: Config[Any]) -> Job:
        if getattr(config.task, "chat_date", None) == "auto":
            config = replace(config, task=replace(config.task, chat_date=self._date))
        frozen = replace(self._pinned(config), output=sections.OutputConfig("auto"))
        return Job(number, values, to_tree(frozen), frozen)

    def _pinned(self, node: Any) -> Any:
        """With the commit of each model and adapter, wherever in the config it stands."""
        if isinstance(node, sections.ModelConfig | sections.DraftModelConfig):
            return replace(node, revision=self._commit(node.source, node.revision))
        if isinstance(node, sections.AdapterConfig):
            return replace(node, source=self._source(node.source))
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{name: self._pinned(child) for name, child in vars(node).items()})
        return tuple(map(self._pinned, node)) if isinstance(node, tuple) else node


def _commit(source: str, revision: str | None) -> str | None:
    with suppress(InputError):  # the job fails with this error, and the others go on
        if is_hub_id(source):
            return locate(sections.ModelConfig(source, revision, None, False, None, None, ()))[0].commit
    return revision


def _source(source: str) -> str:
    with suppress(InputError):
        return pinned_source(source)
    return source


log = logging.getLogger(__name__)


class _StoppedError(Exception):
    """A job failed under `sweep.on_failure: stop`."""


class Search:
    def __init__(self, sweep: SweepRecord, settings: sections.OptunaSweeperConfig, runner: JobRunner) -> None:
        self._sweep = sweep
        self._settings = settings
        self._runner = runner
        self._freezer = Freezer(sweep.date)
        self._trials = 0

    def run(self) -> None:
        space = [_expression(dimension) for dimension in self._sweep.space.dimensions]
        try:
            hydra_plugins.search(self._settings, self._runner.mailbox.folder, space, self._evaluate)
        except _StoppedError:
            return

    def _evaluate(self, proposals: list[list[str]]) -> list[float | None]:
        trials = [self._job(self._point(proposal)) for proposal in proposals]
        self._sweep.save()
        self._runner.run([job for job in trials if job])
        if self._runner.mailbox.is_stopped:
            raise _StoppedError
        return [self._objective(job) if job else None for job in trials]

    def _point(self, proposal: list[str]) -> Point:
        point: Point = {}
        for dimension, text in zip(self._sweep.space.dimensions, proposal, strict=True):
            step = [json.loads(text)] if dimension.interval else dimension.steps[int(text)]
            point |= zip(dimension.keys, step, strict=True)
        return point

    def _job(self, point: Point) -> Job | None:
        """None for values that are each valid but do not go together. The search goes on without them."""
        number, jobs = self._trials, self._sweep.jobs
        try:
            config = self._sweep.space.config(TASKS, point)
        except ConfigError as error:
            log.warning("skipping the trial %s: %s %s", json.dumps(point), *error.faults[0])
            return None
        self._trials += 1
        # Once a trial has turned out otherwise than before, Optuna proposes others after it.
        if number == len(jobs) or jobs[number].values != point:
            jobs[number:] = [self._freezer.job(number, point, config)]
        return jobs[number]

    def _objective(self, job: Job) -> float | None:
        row, metric = summary_row(self._sweep, job), self._settings.metric
        if row["status"] != "complete":
            return None
        if row.get(metric) is None:
            raise RunError(f"job {job.number} has no {metric} in its metrics.json, so it cannot be the objective")
        return float(row[metric])


def _expression(dimension: Dimension) -> str:
    """Listed values are searched by their index, which works for values of any type."""
    last = len(dimension.steps) - 1
    if dimension.interval:
        return dimension.interval
    return f"int(interval(0,{last}))" if dimension.is_ordered else f"choice({','.join(map(str, range(last + 1)))})"


def checked_sweep(source: Source, overrides: Iterable[str], prompts: Sequence[str]) -> SweepPlan:
    plan = load_sweep(TASKS, source, overrides, prompts)
    check_input((config for _, config in plan.jobs), StoredRun)
    return plan


@contextmanager
def create_sweep(plan: SweepPlan) -> Iterator[SweepRecord]:
    """Freeze every job into a new folder, which stays locked. From here on, the sweep can be resumed."""
    require_plugins(plan.settings)
    path, today = output_path(plan.jobs[0][1], "sweeps"), date.today().isoformat()
    freezer, listed = Freezer(today), plan.jobs if plan.settings.sweeper.name == "grid" else []
    jobs = [freezer.job(number, values, config) for number, (values, config) in enumerate(listed)]
    sweep = SweepRecord(path, plan.settings, plan.space, today, jobs)
    with locked_empty(path):
        sweep.save()
        yield sweep


@contextmanager
def reopen_sweep(path: Path) -> Iterator[SweepRecord]:
    """It is read only once it is locked, since a search that is still going adds jobs."""
    require_sweep(path)
    with locked(path):
        sweep = SweepRecord.open(path)
        require_plugins(sweep.settings)
        yield sweep


def run_sweep(sweep: SweepRecord, watcher: SweepWatcher) -> list[SummaryRow]:
    """Do whatever is not done yet in a locked sweep, and return the summary."""
    sweeper = sweep.settings.sweeper
    with writing(sweep.path), ExitStack() as held:
        held.callback(process_models.cache_clear)
        held.callback(process_models().close)
        runner = JobRunner(sweep, watcher)
        watcher.started(
            sweep, (len(sweep.jobs) if sweeper.name == "grid" else sweeper.trials) * sweep.settings.sweep.shards
        )
        try:
            if sweeper.name == "grid":
                runner.run(sweep.jobs)
            else:
                Search(sweep, sweeper, runner).run()
            runner.notice_edits()
        finally:
            rows = [summary_row(sweep, job) for job in sweep.jobs]
            write_summary(sweep, rows)
    return rows


def best_row(sweep: SweepRecord, rows: list[SummaryRow]) -> SummaryRow | None:
    """Of a search, the first job with the best objective."""
    sweeper = sweep.settings.sweeper
    if sweeper.name == "grid" or not (complete := [row for row in rows if row["status"] == "complete"]):
        return None
    return (max if sweeper.direction == "maximize" else min)(complete, key=lambda row: row[sweeper.metric])
