"""`doppler sweep`: starting one, and running or resuming it."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import date

from filelock import FileLock, Timeout

from doppler_engine.config.load import Source
from doppler_engine.config.sweep import SweepPlan, load_sweep
from doppler_engine.errors import InputError
from doppler_engine.experiments.store import StoredRun, output_path
from doppler_engine.experiments.sweep.freeze import Freezer
from doppler_engine.experiments.sweep.hydra_plugins import require_plugins
from doppler_engine.experiments.sweep.jobs import JobRunner
from doppler_engine.experiments.sweep.record import (
    SummaryRow,
    SweepRecord,
    SweepWatcher,
    summary_row,
    write_summary,
)
from doppler_engine.experiments.sweep.search import Search
from doppler_engine.experiments.sweep.worker import process_models
from doppler_engine.storage import writing
from doppler_engine.tasks.registry import TASKS, check_input


def checked_sweep(source: Source, overrides: Iterable[str], prompts: Sequence[str]) -> SweepPlan:
    plan = load_sweep(TASKS, source, overrides, prompts)
    check_input((config for _, config in plan.jobs), StoredRun)
    return plan


def create_sweep(plan: SweepPlan) -> SweepRecord:
    """Freeze every job into a new folder. From here on, the sweep can be resumed."""
    require_plugins(plan.settings)
    path, today = output_path(plan.jobs[0][1], "sweeps"), date.today().isoformat()
    freezer, listed = Freezer(today), plan.jobs if plan.settings.sweeper.name == "grid" else []
    jobs = [freezer.job(number, values, config) for number, (values, config) in enumerate(listed)]
    sweep = SweepRecord(path, plan.settings, plan.space, today, jobs)
    sweep.save()
    return sweep


def run_sweep(sweep: SweepRecord, watcher: SweepWatcher) -> list[SummaryRow]:
    """Do whatever is not done yet, and return the summary."""
    require_plugins(sweep.settings)
    sweeper = sweep.settings.sweeper
    with writing(sweep.path), ExitStack() as held:
        try:
            held.enter_context(FileLock(sweep.path / ".lock").acquire(blocking=False))
        except Timeout as error:
            raise InputError(f"another process is running the sweep in {sweep.path}") from error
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
