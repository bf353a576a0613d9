"""A sweep folder: sweep.json, with the settings and every job's frozen config, and the summary of its jobs."""

import csv
import io
import json
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from doppler_engine.config.load import stored_config
from doppler_engine.config.root import Config
from doppler_engine.config.sections import SweepConfig
from doppler_engine.config.sweep_space import Point, SweepSpace
from doppler_engine.config.tree import from_tree, to_tree
from doppler_engine.errors import InputError
from doppler_engine.experiments.store import StoredRun
from doppler_engine.storage import read_stored, write_json, write_text, writing

SWEEP = "sweep.json"
SWEEP_VERSION = 1
ERROR = "error.txt"


@dataclass(frozen=True)
class Job:
    number: int
    values: Point
    config: Config


@dataclass(frozen=True)
class SweepRecord:
    path: Path
    settings: SweepConfig
    space: SweepSpace
    date: str  # what `task.chat_date: auto` means in every job, whenever it runs
    jobs: list[Job]

    def folder(self, job: Job) -> Path:
        return self.path / str(job.number)

    def save(self) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        jobs = [{"values": job.values, "config": to_tree(job.config)} for job in self.jobs]
        fields = {"settings": to_tree(self.settings), "date": self.date, "space": self.space.stored(), "jobs": jobs}
        write_json(self.path / SWEEP, {"format_version": SWEEP_VERSION, **fields})

    @classmethod
    def open(cls, path: Path) -> Self:
        if not is_sweep(path):
            raise InputError(f"{path} has no {SWEEP}: it is not a sweep folder, or its sweep never started")
        stored = read_stored(path / SWEEP, "sweep.json", SWEEP_VERSION)
        jobs = [Job(number, job["values"], stored_config(job["config"])) for number, job in enumerate(stored["jobs"])]
        settings = from_tree(SweepConfig, stored["settings"])
        return cls(path.absolute(), settings, SweepSpace.from_stored(stored["space"]), stored["date"], jobs)


def is_sweep(path: Path) -> bool:
    return (path / SWEEP).is_file()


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
            names = (sweep / "superseded" / f"{folder.name}-{attempt}" for attempt in count(1))
            (sweep / "superseded").mkdir(exist_ok=True)
            folder.rename(next(name for name in names if not name.exists()))
        elif folder.exists():
            shutil.rmtree(folder)


SummaryRow = dict[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def summary_row(sweep: SweepRecord, job: Job) -> SummaryRow:
    """From the job's folder as it is now."""
    row = {"job": job.number, "status": "not run", "error": None, **job.values}
    if (error := error_in(sweep.folder(job))) is not None:
        return row | {"status": "failed", "error": error}
    try:
        return row | {"status": "complete"} | StoredRun(sweep.folder(job)).scalar_metrics
    except InputError:
        return row


def write_summary(sweep: SweepRecord, rows: list[SummaryRow]) -> None:
    write_text(sweep.path / "summary.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = io.StringIO()
    csv.writer(table).writerows([map(_cell, columns), *([_cell(row.get(name)) for name in columns] for row in rows)])
    write_text(sweep.path / "summary.csv", table.getvalue())


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value
