"""One unit of a sweep, a job or a shard of one, in whichever process the launcher gives it to.

Workers and the sweep's own process talk through small files in `.work`, which every launcher can reach.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from doppler_engine.config.load import config_sha256, stored_config
from doppler_engine.config.root import Config
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import DopplerError, InputError
from doppler_engine.experiments.receipt import Receipt, changes_on_disk
from doppler_engine.experiments.resume import is_same_work, keep_whole_lines, unfinished_receipt
from doppler_engine.experiments.run import Watcher, record
from doppler_engine.experiments.store import StoredRun, locked, locked_empty
from doppler_engine.experiments.sweep.record import ERROR, error_in, mismatch, set_aside, write_error
from doppler_engine.loading.allocation import VISIBLE_DEVICES
from doppler_engine.loading.devices import LocalRank
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.storage import writing
from doppler_engine.tasks.registry import TASKS

_SEAT_RETRY_SECONDS = 0.1
_OWNER_POLL_SECONDS = 0.5


@cache
def process_models() -> ModelCache:
    """It outlives a job, so that a process loads shared weights once."""
    return ModelCache()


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
    visible_devices: str | None  # the owner's CUDA_VISIBLE_DEVICES
    reserves_gpu: bool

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

    def post(self, unit: str, config: Config[Any]) -> None:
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
            # submitit's local executor hides every GPU from its workers.
            os.environ.pop(VISIBLE_DEVICES, None)
            if self.visible_devices is not None:
                os.environ[VISIBLE_DEVICES] = self.visible_devices
        # A cluster's worker outlives a killed sweep. If it is still at this unit, it is waited for.
        with FileLock(self.folder / f"{unit}.lock"), self._seat() as models:
            if self.is_stopped:
                return
            (self.folder / f"{unit}.started").touch()
            try:
                self._run(models, unit)
            except Exception as error:
                self.fail(unit, str(error) if isinstance(error, DopplerError) else f"{type(error).__name__}: {error}")
            (self.folder / f"{unit}.ended").touch()

    def _run(self, models: ModelCache, unit: str) -> None:
        config, folder = (
            stored_config(TASKS, json.loads((self.folder / f"{unit}.json").read_text())),
            self.run_folder(unit),
        )
        if staleness(folder, lambda version: config_sha256(config)) != []:
            record(models, config, folder, Watcher(), partial(_claim, self.sweep, folder, config))
        (folder / ERROR).unlink(missing_ok=True)

    @contextmanager
    def _seat(self) -> Iterator[ModelCache]:
        """Each local worker takes a numbered seat, which decides its GPU. It keeps the one it had, if it can."""
        models, seats = process_models(), self.local_workers
        first = models.rank.number % seats
        if seats == 1:  # no rival here; on a cluster, a lock would make all nodes queue
            models.rank = LocalRank(0, 1, self.reserves_gpu)
            yield models
            return
        for number in cycle([*range(first, seats), *range(first)]):
            try:
                held = FileLock(self.folder / f"seat-{number}.lock").acquire(blocking=False)
            except Timeout:
                time.sleep(_SEAT_RETRY_SECONDS / seats)
                continue
            with held:
                models.rank = LocalRank(number, seats)
                yield models
                return


def staleness(folder: Path, requested: Callable[[int], str]) -> list[str] | None:
    """Why a finished run no longer stands for its job: empty if it does, and None if there is no finished run."""
    try:
        run = StoredRun(folder)
    except InputError:
        return None
    try:
        reasons = [f"{folder / name} was edited" for name in run.edited_files()]
    except InputError as error:
        return [str(error)]
    if reason := mismatch(run, requested):
        reasons.append(reason)
    return reasons + changes_on_disk(run.receipt, process_models())


@contextmanager
def _claim(sweep: Path, folder: Path, config: Config[Any], receipt: Receipt) -> Iterator[int]:
    """Results stay only of an unfinished attempt at the very same work. Anything else is set aside."""
    if folder.exists():
        with locked(folder):
            earlier = unfinished_receipt(folder)
            # What probes saved is not in step with the results, so such a job starts over.
            if earlier and is_same_work(earlier, receipt) and not config.probes and (kept := keep_whole_lines(folder)):
                yield kept
                return
        set_aside(sweep, folder)  # unlocked, as Windows moves no folder with an open file
    with locked_empty(folder):
        yield 0
