"""One unit of a sweep, a job or a shard of one, in whichever process the launcher gives it to."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from doppler_engine.config.load import config_sha256
from doppler_engine.config.root import Config
from doppler_engine.errors import DopplerError, InputError
from doppler_engine.experiments.receipt import Receipt, changes_on_disk
from doppler_engine.experiments.resume import is_same_work, keep_whole_lines, unfinished_receipt
from doppler_engine.experiments.run import Watcher, record
from doppler_engine.experiments.store import StoredRun, locked, locked_empty
from doppler_engine.experiments.sweep.mailbox import Mailbox
from doppler_engine.experiments.sweep.record import mismatch, set_aside
from doppler_engine.loading.allocation import VISIBLE_DEVICES
from doppler_engine.loading.devices import LocalRank
from doppler_engine.loading.model_cache import ModelCache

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


def run_beside(unit: str, mailbox: Mailbox, rank: LocalRank, owner: int, visible_devices: str | None) -> None:
    """In a worker on the machine of the sweep's process, `owner`, and with that one's CUDA_VISIBLE_DEVICES."""
    _end_with(owner)
    # submitit's local executor hides every GPU from its workers.
    os.environ.pop(VISIBLE_DEVICES, None)
    if visible_devices is not None:
        os.environ[VISIBLE_DEVICES] = visible_devices
    run_unit(mailbox, unit, rank)


def run_unit(mailbox: Mailbox, unit: str, rank: LocalRank) -> bool:
    """False if the sweep has stopped, so that the unit did not start."""
    if mailbox.is_stopped:
        return False
    models, folder = process_models(), mailbox.run_folder(unit)
    models.rank = rank
    try:
        config, located = mailbox.configs_of(unit)
        if not is_done(folder, config):
            record(models, located, folder, Watcher(), partial(_claim, mailbox.sweep, folder, config))
    except Exception as error:
        mailbox.end(unit, str(error) if isinstance(error, DopplerError) else f"{type(error).__name__}: {error}")
    else:
        mailbox.end(unit, None)
    return True


def is_done(folder: Path, config: Config[Any]) -> bool:
    return staleness(folder, lambda version: config_sha256(config)) == []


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
    return reasons + changes_on_disk(run.located_files(), process_models())


@contextmanager
def _claim(sweep: Path, folder: Path, config: Config[Any], receipt: Receipt) -> Iterator[int]:
    """Results stay only of an unfinished attempt at the very same work. Anything else is set aside."""
    receipt["requested_sha256"] = config_sha256(config)  # as its entry has it, wherever its inputs have moved
    if folder.exists():
        with locked(folder):
            earlier = unfinished_receipt(folder)
            # What probes saved is not in step with the results, so such a job starts over.
            if (
                earlier
                and is_same_work(earlier, receipt, folder)
                and not config.probes
                and (kept := keep_whole_lines(folder))
            ):
                yield kept
                return
        set_aside(sweep, folder)  # unlocked, as Windows moves no folder with an open file
    with locked_empty(folder):
        yield 0
