"""A sweep's life: its jobs are listed or proposed by Optuna, frozen, run, and resumed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from doppler_engine.config.load import Source
from doppler_engine.config.sections import SweepConfig
from doppler_engine.config.sweep import SweepPlan, load_sweep, with_launcher_values
from doppler_engine.errors import InputError, refuse
from doppler_engine.experiments.store import StoredRun, locked, locked_empty, output_path
from doppler_engine.experiments.sweep.freeze import Freezer
from doppler_engine.experiments.sweep.jobs import JobRunner
from doppler_engine.experiments.sweep.launchers import JoblibWorker, Launcher, LocalLauncher, SubmititWorker
from doppler_engine.experiments.sweep.mailbox import Mailbox
from doppler_engine.experiments.sweep.record import (
    SummaryRow,
    SweepRecord,
    SweepWatcher,
    require_sweep,
    summary_row,
    write_summary,
)
from doppler_engine.experiments.sweep.slurm_launcher import SlurmLauncher, require_slurm
from doppler_engine.experiments.sweep.worker import process_models
from doppler_engine.loading.devices import LocalRank
from doppler_engine.storage import writing
from doppler_engine.tasks.registry import TASKS, check_input

# Each of these extras is named after its one package.
_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "optuna": "optuna"}


def checked_sweep(source: Source, overrides: Iterable[str], prompts: Sequence[str]) -> SweepPlan:
    plan = load_sweep(TASKS, source, overrides, prompts)
    check_input((config for _, config in plan.jobs), StoredRun)
    return plan


def _require_means(settings: SweepConfig, detach: bool) -> None:
    if detach and settings.launcher.name != "submitit_slurm":
        raise InputError("only a sweep with launcher=submitit_slurm can be detached; other workers end with it")
    if detach and settings.sweeper.name != "grid":
        raise InputError("a search cannot be detached, since it proposes jobs from the results of earlier ones")
    for group, name in (("launcher", settings.launcher.name), ("sweeper", settings.sweeper.name)):
        if name in _EXTRAS and not find_spec(_EXTRAS[name]):
            raise refuse(group, f"{name} needs an extra: install doppler-engine[{_EXTRAS[name]}]")
    if settings.launcher.name == "submitit_slurm":
        require_slurm()


def _launcher(sweep: SweepRecord, detach: bool) -> Launcher:
    mailbox, settings = Mailbox(sweep.path, sweep.settings.sweep.on_failure == "stop"), sweep.settings.launcher
    mailbox.reset()
    if settings.name == "basic":
        return Launcher(mailbox)
    if settings.name == "submitit_slurm":
        return SlurmLauncher(mailbox, settings, detach)
    ranks = [LocalRank(number, settings.workers) for number in range(settings.workers)]
    if settings.name == "joblib":
        return LocalLauncher(mailbox, [JoblibWorker(mailbox, rank) for rank in ranks])
    return LocalLauncher(mailbox, [SubmititWorker(mailbox, rank, settings.timeout_min) for rank in ranks])


@contextmanager
def create_sweep(plan: SweepPlan, detach: bool) -> Iterator[SweepRecord]:
    """Freeze every job into a new folder, which stays locked. From here on, the sweep can be resumed."""
    _require_means(plan.settings, detach)
    path, today = output_path(plan.jobs[0][1], "sweeps"), date.today().isoformat()
    freezer, listed = Freezer(today), plan.jobs if plan.settings.sweeper.name == "grid" else []
    jobs = [freezer.job(number, values, config) for number, (values, config) in enumerate(listed)]
    sweep = SweepRecord(path, plan.settings, plan.space, today, jobs)
    with locked_empty(path):
        sweep.save()
        yield sweep


@contextmanager
def reopen_sweep(path: Path, overrides: Iterable[str], detach: bool) -> Iterator[SweepRecord]:
    """It is read only once it is locked, since a search that is still going adds jobs."""
    require_sweep(path)
    with locked(path):
        sweep = SweepRecord.open(path)
        settings = with_launcher_values(TASKS, sweep.settings, overrides)
        _require_means(settings, detach)
        if settings != sweep.settings:
            (sweep := replace(sweep, settings=settings)).save()
        yield sweep


def run_sweep(sweep: SweepRecord, watcher: SweepWatcher, detach: bool) -> list[SummaryRow]:
    """Do whatever is not done yet in a locked sweep, or with `detach` only submit it, and return the summary."""
    sweeper = sweep.settings.sweeper
    with writing(sweep.path), ExitStack() as held:
        held.callback(process_models.cache_clear)
        held.callback(process_models().close)
        runner = JobRunner(sweep, watcher, held.enter_context(_launcher(sweep, detach)))
        watcher.started(
            sweep, (len(sweep.jobs) if sweeper.name == "grid" else sweeper.trials) * sweep.settings.sweep.shards
        )
        try:
            if sweeper.name == "grid":
                runner.run(sweep.jobs)
            else:
                from doppler_engine.experiments.sweep.search import Search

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
