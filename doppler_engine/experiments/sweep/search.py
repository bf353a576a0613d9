"""A sweep whose jobs Optuna proposes.

Its sampler is seeded, so a resumed search proposes the same trials again and finds them finished.
"""

import json
import logging

from doppler_engine.config.sections import OptunaSweeperConfig
from doppler_engine.config.sweep_space import Dimension, Point
from doppler_engine.errors import ConfigError, RunError
from doppler_engine.experiments.sweep import hydra_plugins
from doppler_engine.experiments.sweep.freeze import Freezer
from doppler_engine.experiments.sweep.jobs import JobRunner
from doppler_engine.experiments.sweep.record import Job, SweepRecord, summary_row
from doppler_engine.tasks.registry import TASKS

log = logging.getLogger(__name__)


class _StoppedError(Exception):
    """A job failed under `sweep.on_failure: stop`."""


class Search:
    def __init__(self, sweep: SweepRecord, settings: OptunaSweeperConfig, runner: JobRunner) -> None:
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
