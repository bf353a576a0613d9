"""A sweep folder: sweep.json, with the settings and every job's frozen config, and the summary of its jobs."""

import csv
import io
import json
import logging
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self

from doppler_engine.config.load import config_sha256, stored_config
from doppler_engine.config.migrate import migrate
from doppler_engine.config.paths import follow_move
from doppler_engine.config.root import Config
from doppler_engine.config.sections import SweepConfig
from doppler_engine.config.sweep_space import Point, SweepSpace
from doppler_engine.config.tree import Tree, from_tree, to_tree
from doppler_engine.errors import InputError
from doppler_engine.experiments.store import SUPERSEDED, StoredRun
from doppler_engine.storage import read_stored, version_of, write_json, write_text, writing
from doppler_engine.tasks.registry import TASKS

log = logging.getLogger(__name__)

SWEEP = "sweep.json"
ERROR = "error.txt"
SummaryRow = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")


@dataclass(frozen=True)
class Job:
    number: int
    values: Point
    stored: Tree  # its config, in the version of the release that froze it
    config: Config[Any]

    def sha256(self, version: int) -> str:
        """Of its config, as the release with that `schema_version` requested it."""
        migrate(tree := deepcopy(self.stored), version)
        return config_sha256(tree)


@dataclass(frozen=True)
class SweepRecord:
    path: Path
    settings: SweepConfig
    space: SweepSpace
    date: str  # what `task.chat_date: auto` means in every job, whenever it runs
    jobs: list[Job]

    def folder(self, job: Job) -> Path:
        return self.path / str(job.number)

    def locate(self, path: str) -> str:
        """Where a path in a job's config leads now."""
        return path if Path(path).exists() else follow_move(path, self._origin, self.path.resolve())

    @cached_property
    def _origin(self) -> Path:
        """Where it was when it froze its jobs."""
        stated = self.space.config(TASKS, self.jobs[0].values).output.dir
        return Path(self.space.cwd, "sweeps", self.path.name) if stated == "auto" else Path(stated)

    def save(self) -> None:
        jobs = [{"values": job.values, "config": job.stored} for job in self.jobs]
        fields = {"settings": to_tree(self.settings), "date": self.date, "space": self.space.stored(), "jobs": jobs}
        write_json(self.path / SWEEP, {"format_version": version_of("sweep"), **fields})

    @classmethod
    def open(cls, path: Path) -> Self:
        require_sweep(path)
        stored = read_stored(path / SWEEP, "sweep")
        jobs = [
            Job(number, job["values"], job["config"], stored_config(TASKS, job["config"]))
            for number, job in enumerate(stored["jobs"])
        ]
        settings = from_tree(SweepConfig, stored["settings"])
        return cls(path.absolute(), settings, SweepSpace.from_stored(stored["space"]), stored["date"], jobs)


class SweepWatcher:
    """Sees a sweep as it goes. A unit is a job or a shard. This one shows nothing."""

    def started(self, sweep: SweepRecord, units: int) -> None: ...

    def skipped(self, units: int) -> None: ...

    def ended(self, unit: str, error: str | None) -> None: ...


def is_sweep(path: Path) -> bool:
    return (path / SWEEP).is_file()


def require_sweep(path: Path) -> None:
    if not is_sweep(path):
        raise InputError(f"{path} has no {SWEEP}: it is not a sweep folder, or its sweep never started")


def mismatch(run: StoredRun, requested: Callable[[int], str]) -> str | None:
    """Says so if the run is not the job's. `requested` gives the digest of the job's config in a `schema_version`."""
    if run.receipt["requested_sha256"] == requested(run.receipt["formats"].get("config", 1)):
        return None
    return f"{run.path} holds a run of another config than its entry in {SWEEP}"


def write_error(folder: Path, message: str) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / ERROR, message + "\n")


def error_in(folder: Path) -> str | None:
    return (folder / ERROR).read_text(encoding="utf-8").rstrip() if (folder / ERROR).is_file() else None


def set_aside(sweep: Path, folder: Path) -> None:
    """Clear the way for a job to be done again. Results that it had are kept under `superseded`."""
    with writing(folder):
        if any(path.stat().st_size for path in folder.glob("results*.jsonl")):
            names = (sweep / SUPERSEDED / f"{folder.name}-{attempt}" for attempt in count(1))
            (sweep / SUPERSEDED).mkdir(exist_ok=True)
            folder.rename(next(name for name in names if not name.exists()))
        elif folder.exists():
            shutil.rmtree(folder)


def summary_row(sweep: SweepRecord, job: Job) -> SummaryRow:
    """From the job's folder as it is now."""
    row = {"job": job.number, "status": "not run", "error": None, **job.values}
    if (error := error_in(sweep.folder(job))) is not None:
        return row | {"status": "failed", "error": error}
    try:
        if error := mismatch(run := StoredRun(sweep.folder(job)), job.sha256):
            log.warning("job %d counts as failed, and --resume does it again: %s", job.number, error)
            return row | {"status": "failed", "error": error}
        return row | {"status": "complete"} | run.scalar_metrics
    except InputError:
        return row


def job_run(sweep: SweepRecord, number: int) -> StoredRun:
    """Of a job that its summary row calls complete. Its config is known, and slow to load again."""
    run = StoredRun(sweep.folder(job := sweep.jobs[number]))
    run.config = job.config
    return run


def write_summary(sweep: SweepRecord, rows: list[SummaryRow]) -> None:
    write_text(sweep.path / "summary.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = io.StringIO()
    csv.writer(table).writerows(
        [map(csv_cell, columns), *([csv_cell(row.get(name)) for name in columns] for row in rows)]
    )
    write_text(sweep.path / "summary.csv", table.getvalue())


def csv_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value
