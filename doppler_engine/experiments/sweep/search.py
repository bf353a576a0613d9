"""A search: Optuna proposes each batch of jobs from the objectives of those before.

Only the jobs are stored. A resume goes through them with a freshly seeded sampler, which thus regains its state.
"""

import json
import logging
from contextlib import ExitStack
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from doppler_engine.config.sections import OptunaSweeperConfig
from doppler_engine.config.sweep_space import Dimension, Point, parse_interval
from doppler_engine.errors import ConfigError, RunError
from doppler_engine.experiments.sweep.freeze import Freezer
from doppler_engine.experiments.sweep.jobs import JobRunner
from doppler_engine.experiments.sweep.record import Job, SweepRecord, summary_row
from doppler_engine.tasks.registry import TASKS

log = logging.getLogger(__name__)
_SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}


class Search:
    def __init__(self, sweep: SweepRecord, settings: OptunaSweeperConfig, runner: JobRunner) -> None:
        self._sweep = sweep
        self._settings = settings
        self._runner = runner
        self._freezer = Freezer(sweep.date)
        self._dimensions = {f"dimension{number}": each for number, each in enumerate(sweep.space.dimensions)}
        self._distributions = {name: _distribution(each) for name, each in self._dimensions.items()}
        self._visited = 0  # of the sweep's jobs
        self._has_new_objectives = False
        self._has_other_sampler = False

    def run(self) -> None:
        with ExitStack() as quiet:  # the sweep reports each job itself
            quiet.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            optuna.logging.set_verbosity(logging.ERROR)
            self._search()

    def _search(self) -> None:
        settings, proposed = self._settings, 0
        study = optuna.create_study(
            sampler=_SAMPLERS[settings.sampler](seed=settings.seed), direction=settings.direction
        )
        while count := min(settings.batch, max(settings.trials - proposed, len(self._sweep.jobs) - self._visited)):
            proposed += count
            trials = [study.ask(self._distributions) for _ in range(count)]
            jobs = [self._job(self._point(trial.params)) for trial in trials]
            self._sweep.save()
            self._has_new_objectives |= bool(self._runner.run([job for job in jobs if job]))
            if self._runner.mailbox.is_stopped:
                return
            for trial, job in zip(trials, jobs, strict=True):
                self._tell(study, trial, job)

    def _point(self, params: dict[str, Any]) -> Point:
        point: Point = {}
        for name, dimension in self._dimensions.items():
            step = [params[name]] if dimension.interval else dimension.steps[params[name]]
            point |= zip(dimension.keys, step, strict=True)
        return point

    def _params(self, point: Point) -> dict[str, Any]:
        steps = {name: [point[key] for key in each.keys] for name, each in self._dimensions.items()}
        return {
            name: steps[name][0] if each.interval else each.steps.index(steps[name])
            for name, each in self._dimensions.items()
        }

    def _job(self, point: Point) -> Job | None:
        """None for values that are each valid but do not go together. The search goes on without them."""
        number, jobs = self._visited, self._sweep.jobs
        try:
            config = self._sweep.space.config(TASKS, point)
        except ConfigError as error:
            log.warning("skipping the trial %s: %s %s", json.dumps(point), *error.faults[0])
            return None
        self._visited += 1
        if number < len(jobs) and jobs[number].values == point:
            return jobs[number]
        # Once a trial has turned out otherwise than before, Optuna proposes others after it, as in an unbroken search.
        # If none has, then another version of Optuna proposed the stored jobs, and they stand.
        if number < len(jobs) and (self._has_other_sampler or not self._has_new_objectives):
            log.info("another version of Optuna began this search; its trials are kept")
            self._has_other_sampler = True
        else:
            jobs[number:] = [self._freezer.job(number, point, config)]
        return jobs[number]

    def _tell(self, study: optuna.Study, trial: optuna.Trial, job: Job | None) -> None:
        objective = self._objective(job) if job else None
        if job and objective is not None and job.values == self._point(trial.params):
            study.tell(trial, objective)
            return
        study.tell(trial, state=TrialState.FAIL)
        if job and objective is not None:
            params = self._params(job.values)
            study.add_trial(create_trial(params=params, distributions=self._distributions, value=objective))

    def _objective(self, job: Job) -> float | None:
        row, metric = summary_row(self._sweep, job), self._settings.metric
        if row["status"] != "complete":
            return None
        if row.get(metric) is None:
            raise RunError(f"job {job.number} has no {metric} in its metrics.json, so it cannot be the objective")
        return float(row[metric])


def _distribution(dimension: Dimension) -> BaseDistribution:
    """Listed values are searched by their index, which works for values of any type."""
    if not dimension.interval:
        count = len(dimension.steps)
        return IntDistribution(0, count - 1) if dimension.is_ordered else CategoricalDistribution(range(count))
    low, high, is_integral, is_log = parse_interval(dimension.keys[0], dimension.interval)
    return IntDistribution(int(low), int(high), is_log) if is_integral else FloatDistribution(low, high, is_log)
