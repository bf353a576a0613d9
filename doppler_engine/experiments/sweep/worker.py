"""One unit of a sweep, a job or a shard of one, in whichever process the launcher gives it to.

Workers and the sweep's own process talk through small files in `.work`, which every launcher can reach.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from doppler_engine.config.load import stored_config
from doppler_engine.config.root import Config
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import DopplerError
from doppler_engine.experiments.run import Watcher, record
from doppler_engine.experiments.sweep.record import ERROR, error_in, write_error
from doppler_engine.experiments.sweep.resume import salvage, staleness
from doppler_engine.experiments.workbench import Workbench
from doppler_engine.loading.devices import LocalRank
from doppler_engine.storage import writing

_SEAT_RETRY_SECONDS = 0.1
_OWNER_POLL_SECONDS = 0.5


@cache
def process_workbench() -> Workbench:
    """It outlives a job, so that a process loads shared weights once."""
    return Workbench()


@cache
def _end_with(owner: int) -> None:
    """A worker left behind by a killed sweep would hold its GPU for minutes."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(owner)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_OWNER_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="doppler-owner", daemon=True).start()


@dataclass(frozen=True)
class Mailbox:
    sweep: Path
    local_workers: int
    stops_on_failure: bool
    owner: int | None  # the sweep's process, if it is on the workers' machine

    @property
    def folder(self) -> Path:
        return self.sweep / ".work"

    def run_folder(self, unit: str) -> Path:
        """A unit is named `JOB` or `JOB-SHARD`."""
        return self.sweep / "shards" / unit if "-" in unit else self.sweep / unit

    def reset(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            (self.folder / "stop").unlink(missing_ok=True)

    def post(self, unit: str, config: Config) -> None:
        with writing(self.folder):
            for mark in ("started", "ended"):
                (self.folder / f"{unit}.{mark}").unlink(missing_ok=True)
            (self.folder / f"{unit}.json").write_text(json.dumps(to_tree(config)))

    def has(self, unit: str, mark: str) -> bool:
        return (self.folder / f"{unit}.{mark}").exists()

    @property
    def is_stopped(self) -> bool:
        return (self.folder / "stop").exists()

    def fail(self, unit: str, message: str) -> None:
        write_error(self.run_folder(unit), message)
        if self.stops_on_failure:
            with writing(self.folder):
                (self.folder / "stop").touch()

    def error_of(self, unit: str) -> str | None:
        return error_in(self.run_folder(unit))

    def __call__(self, launched: Any) -> None:
        """The function that Hydra launches."""
        unit = str(launched.unit)
        if self.owner not in (None, os.getpid()):
            _end_with(self.owner)
        # A cluster's worker outlives a killed sweep. If it is still at this unit, it is waited for.
        with FileLock(self.folder / f"{unit}.lock"), self._seat() as bench:
            if self.is_stopped:
                return
            (self.folder / f"{unit}.started").touch()
            try:
                self._run(bench, unit)
            except Exception as error:
                self.fail(unit, str(error) if isinstance(error, DopplerError) else f"{type(error).__name__}: {error}")
            (self.folder / f"{unit}.ended").touch()

    def _run(self, bench: Workbench, unit: str) -> None:
        config, folder = stored_config(json.loads((self.folder / f"{unit}.json").read_text())), self.run_folder(unit)
        if staleness(bench, folder, config) != []:
            record(bench, config, folder, Watcher(), partial(salvage, self.sweep, folder, config))
        (folder / ERROR).unlink(missing_ok=True)

    @contextmanager
    def _seat(self) -> Iterator[Workbench]:
        """Each local worker takes a numbered seat, which decides its GPU. It keeps the one it had, if it can."""
        bench, seats = process_workbench(), self.local_workers
        first = bench.residence.worker.number % seats
        if seats == 1:  # no rival here; on a cluster, a lock would make all nodes queue
            bench.residence.worker = LocalRank(0, 1)
            yield bench
            return
        for number in cycle([*range(first, seats), *range(first)]):
            try:
                held = FileLock(self.folder / f"seat-{number}.lock").acquire(blocking=False)
            except Timeout:
                time.sleep(_SEAT_RETRY_SECONDS / seats)
                continue
            with held:
                bench.residence.worker = LocalRank(number, seats)
                yield bench
                return
