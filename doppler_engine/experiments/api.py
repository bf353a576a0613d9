"""Runs and sweeps from Python: what the commands of the same names do."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from doppler_engine.config.load import Source, override_list, revalidated
from doppler_engine.config.root import Config
from doppler_engine.engine.api import Engine, parts_of
from doppler_engine.engine.results import Row
from doppler_engine.errors import InputError
from doppler_engine.experiments import rescore as rescoring
from doppler_engine.experiments import resume as resuming
from doppler_engine.experiments.comparison import Comparison, Ranking, compare_folders
from doppler_engine.experiments.export import export_rows, flattened
from doppler_engine.experiments.pack import Pack, write_pack
from doppler_engine.experiments.question_table import CompareOptions
from doppler_engine.experiments.replay import ReplayOptions, Verdict, replay_folder
from doppler_engine.experiments.run import Watcher, run_anew
from doppler_engine.experiments.store import RESULTS, StoredRun
from doppler_engine.experiments.sweep.record import SweepRecord, SweepWatcher, is_sweep, summary_row
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.textfile import home_path

log = logging.getLogger(__name__)

Folder = str | os.PathLike[str]
_lending: set[Engine] = set()


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of metrics.json."""

    dir: Path
    metrics: dict[str, Any]

    @cached_property
    def _stored(self) -> StoredRun:
        return StoredRun(self.dir)

    @property
    def config(self) -> Config[Any]:
        """With each `auto` as it was decided."""
        return self._stored.config

    @property
    def receipt(self) -> dict[str, Any]:
        return self._stored.receipt

    @cached_property
    def results(self) -> list[Any]:
        """An object for each line of results.jsonl: a `Result`, or for task=score a `Score`, and so on."""
        if self._stored.has_edited_results():
            log.warning("%s was changed after the run, so its rows may not fit the metrics", self.dir / RESULTS)
        return list(self._stored.results())

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each of them, ready for pandas. A record's `metadata` gives `metadata.KEY`."""
        return [dict(flattened(vars(row))) for row in self.results]


@dataclass(frozen=True)
class Sweep:
    """A sweep folder as it was when it was read."""

    dir: Path
    keys: list[str]  # those that it varies
    summary: list[dict[str, Any]]  # of each job: its number, status, error, swept values and metrics

    @cached_property
    def runs(self) -> dict[int, Run]:
        """Those of the complete jobs, by their numbers."""
        jobs = (job["job"] for job in self.summary if job["status"] == "complete")
        return {number: _run_of(StoredRun(self.dir / str(number))) for number in jobs}

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each sample of each complete job, with `job` and the swept keys."""
        if left_out := [str(job["job"]) for job in self.summary if job["job"] not in self.runs]:
            log.warning("these jobs are not complete, and have no rows: %s", ", ".join(left_out))
        labels = {number: {key: self.summary[number][key] for key in ("job", *self.keys)} for number in self.runs}
        return [labels[number] | row for number, run in self.runs.items() for row in run.rows()]


@dataclass(frozen=True)
class Replay:
    """True if the verdict holds, on the run or on every job of the sweep."""

    verdicts: list[Verdict]

    @property
    def holds(self) -> bool:
        return all(verdict.holds for verdict in self.verdicts)

    def __bool__(self) -> bool:
        return self.holds

    def __str__(self) -> str:
        return "\n".join(map(str, self.verdicts))


class _Callback(Watcher):
    def __init__(self, on_result: Callable[[Any], object] | None) -> None:
        if on_result is not None and not callable(on_result):
            raise InputError(f"on_result must be a function, not {type(on_result).__name__}")
        self._on_result = on_result

    def result(self, result: Row) -> None:
        if self._on_result:
            self._on_result(result)


class _FailureLog(SweepWatcher):
    def ended(self, unit: str, error: str | None) -> None:
        if error:
            log.warning("job %s failed: %s", unit, error)


def run(config: Config[Any], engine: Engine | None = None, on_result: Callable[[Any], object] | None = None) -> Run:
    """Run a config and leave a run folder. With `engine`, it uses that one's weights and loads none.

    `on_result` gets each result once it is saved.
    """
    config, watcher = revalidated(config), _Callback(on_result)
    with closing(ModelCache()) if engine is None else _borrowed(engine) as models:
        return _run_of(run_anew(config, watcher, models))


@contextmanager
def _borrowed(engine: Engine) -> Iterator[ModelCache]:
    """The engine gives up its KV cache meanwhile, so that there is only one, and its other callers wait."""
    core, models = parts_of(engine)
    with core.lock:
        core.refuse_closed()
        if engine in _lending:
            raise InputError("a run is under way on this engine; start the next one after it, not from `on_result`")
        core.release()
        try:
            _lending.add(engine)
            yield models
        finally:
            _lending.discard(engine)
            models.free_unpinned()


def sweep(file: Source = None, overrides: Iterable[str] = (), *, detach: bool = False) -> Sweep:
    """Run a config at each combination of values. It takes what `load_config` takes, and lists such as `seed=0,1`.

    A job that fails is logged, and marked in the `summary`. With `detach`, the jobs are only submitted to Slurm, and
    `resume` collects them.
    """
    from doppler_engine.experiments.sweep.sweep import checked_sweep, create_sweep, run_sweep

    with create_sweep(checked_sweep(file, overrides, ()), detach) as stored:
        return Sweep(stored.path, stored.space.keys, run_sweep(stored, _FailureLog(), detach))


def resume(folder: Folder) -> Run | Sweep:
    """Finish a run or a sweep that broke off."""
    if not is_sweep(path := _path(folder)):
        return _run_of(resuming.resume(path, resuming.saved_config(path), Watcher()))
    from doppler_engine.experiments.sweep.sweep import reopen_sweep, run_sweep

    with reopen_sweep(path, (), detach=False) as stored:
        return Sweep(stored.path, stored.space.keys, run_sweep(stored, _FailureLog(), detach=False))


def load(folder: Folder) -> Run | Sweep:
    """Open a finished run, or a sweep."""
    if not is_sweep(path := _path(folder)):
        return _run_of(StoredRun(path))
    stored = SweepRecord.open(path)
    return Sweep(stored.path, stored.space.keys, [summary_row(stored, job) for job in stored.jobs])


def replay(
    folder: Folder, overrides: Iterable[str] = (), *, sample: str | int | None = None, tolerance: float | None = None
) -> Replay:
    """Run a run, a sweep or a pack again. `sample` is ID or `ID:N`; `tolerance` applies on another device."""
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance must be a number >= 0, not {tolerance!r}")
    options = ReplayOptions(override_list(overrides), None if sample is None else str(sample), tolerance)
    return Replay(list(replay_folder(_path(folder), options)))


def compare(
    a: Folder, b: Folder | None = None, *, metric: str | None = None, cluster: str | None = None, common: bool = False
) -> Comparison | Ranking:
    """Test run B against run A, question by question; or rank the configurations of the sweep A.

    `metric` replaces the task's main one, `cluster` names a field that groups questions, and `common` leaves out the
    questions that some run lacks.
    """
    return compare_folders(_path(a), None if b is None else _path(b), CompareOptions(metric, cluster, common))


def rescore(folder: Folder, overrides: Iterable[str] = ()) -> Run | Sweep:
    """Grade a run or a sweep again into a new folder, with overrides such as `task.grader=number`, and no model."""
    if not is_sweep(path := _path(folder)):
        return _run_of(rescoring.rescore(path, override_list(overrides)))
    stored, rows = rescoring.rescore_sweep(path, override_list(overrides))
    return Sweep(stored.path, stored.space.keys, rows)


def report(folder: Folder, *, metric: str | None = None, cluster: str | None = None) -> Path:
    """Write report.html for a run or a sweep, and return its path."""
    from doppler_engine.experiments.report.page import write_report

    return write_report(_path(folder), metric, cluster)


def export(folder: Folder, file: Folder) -> int:
    """Write the `rows` of a run or a sweep as .csv, .jsonl or .parquet, and return their number."""
    return export_rows(_path(folder), _path(file))


def pack(folder: Folder, file: Folder, *, with_model: bool = False) -> Pack:
    """Write a zip file that `replay` takes on another machine: the folder and its local inputs."""
    return write_pack(_path(folder), _path(file), with_model=with_model)


def _path(folder: Folder | Run | Sweep) -> Path:
    return folder.dir if isinstance(folder, Run | Sweep) else home_path(folder).absolute()


def _run_of(stored: StoredRun) -> Run:
    finished = Run(stored.path, stored.metrics)
    vars(finished)["_stored"] = stored  # which may hold its config already
    return finished
