"""Running a batch of frozen jobs: skip the finished, launch the rest, and join their shards."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.sources import checkpoint_key
from doppler_engine.config.root import Config
from doppler_engine.config.sections import ShardConfig
from doppler_engine.errors import DopplerError, InputError
from doppler_engine.experiments.receipt import IS_MISSING, earlier_release
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep import hydra_plugins, record
from doppler_engine.experiments.sweep.merge import merge, with_shard
from doppler_engine.experiments.sweep.worker import Mailbox, staleness
from doppler_engine.loading.allocation import VISIBLE_DEVICES

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class JobRunner:
    def __init__(self, sweep: record.SweepRecord, watcher: record.SweepWatcher) -> None:
        self._sweep = sweep
        self._watcher = watcher
        self._earlier_release: str | None = None
        launcher = sweep.settings.launcher
        local_workers = launcher.workers if launcher.name == "joblib" or launcher.name == "submitit_local" else 1
        self.mailbox = Mailbox(
            sweep.path,
            local_workers,
            sweep.settings.sweep.on_failure == "stop",
            None if launcher.name == "submitit_slurm" else os.getpid(),
            os.environ.get(VISIBLE_DEVICES),
            launcher.name == "submitit_slurm" and launcher.gpus_per_node is not None,
        )
        self.mailbox.reset()

    def run(self, jobs: list[record.Job]) -> None:
        pending = [job for job in jobs if not self._is_finished(job)]
        if pending and self._earlier_release:
            log.warning(
                "the jobs that %s finished are kept, so this sweep mixes two arithmetics", self._earlier_release
            )
        if self.mailbox.reserves_gpu and any(job.config.backend.name == "numpy" for job in pending):
            log.warning(
                "jobs with backend=numpy leave their reserved GPU idle; launcher.gpus_per_node=null asks for none"
            )
        # Jobs that share weights run side by side, so that a process loads them once.
        keys = {job.number: (_weights_key(job.config), job.config.backend, job.config.kernels) for job in pending}
        order = {key: place for place, key in enumerate(dict.fromkeys(keys.values()))}
        units = {
            name: config
            for job in sorted(pending, key=lambda job: order[keys[job.number]])
            for name, config in self._units(job).items()
        }
        for name, config in units.items():
            self.mailbox.post(name, config)
        with self._reporting(list(units)):
            self._launch(list(units))
        for job in pending if self._sweep.settings.sweep.shards > 1 else ():
            self._merge(job)

    def notice_edits(self) -> None:
        """A file that was edited between two jobs must not leave their figures side by side unremarked."""
        for job in self._sweep.jobs:
            folder = self._sweep.folder(job)
            if not record.error_in(folder) and (reasons := staleness(folder, job.sha256)):
                log.warning("job %d is out of date, and --resume does it again: %s", job.number, "; ".join(reasons))
                _disqualify(folder, reasons)

    def _is_finished(self, job: record.Job) -> bool:
        folder = self._sweep.folder(job)
        reasons = staleness(folder, job.sha256)
        if reasons and (missing := [reason for reason in reasons if reason.endswith(IS_MISSING)]):
            raise InputError(f"job {job.number} is finished, but {missing[0]}; put it back to resume")
        if reasons:
            log.warning("job %d is done again: %s", job.number, "; ".join(reasons))
            _disqualify(folder, reasons)
            return False
        (folder / record.ERROR).unlink(missing_ok=True)
        if reasons is not None:
            self._earlier_release = self._earlier_release or earlier_release(StoredRun(folder).receipt)
            self._watcher.skipped(self._sweep.settings.sweep.shards)
        return reasons is not None

    def _units(self, job: record.Job) -> dict[str, Config[Any]]:
        if (count := self._sweep.settings.sweep.shards) == 1:
            return {str(job.number): job.config}
        return {f"{job.number}-{index}": with_shard(job.config, ShardConfig(index, count)) for index in range(count)}

    def _launch(self, units: list[str]) -> None:
        """If a worker dies, the launcher gives up on all. The units that were running fail, and the rest go on."""
        mailbox = self.mailbox
        while units and not mailbox.is_stopped:
            try:
                hydra_plugins.launch(self._sweep.settings.launcher, mailbox.folder, mailbox, units)
                return
            except Exception as error:
                started = [unit for unit in units if mailbox.has(unit, "started")]
                for unit in [unit for unit in started if not mailbox.has(unit, "ended")] if started else units:
                    mailbox.fail(unit, f"its worker was lost: {type(error).__name__}: {error}")
                    (mailbox.folder / f"{unit}.ended").touch()
                units = [unit for unit in units if not mailbox.has(unit, "ended")]

    def _merge(self, job: record.Job) -> None:
        names, target = list(self._units(job)), self._sweep.folder(job)
        ended = [name for name in names if self.mailbox.has(name, "ended")]
        errors = [f"shard {name}: {error}" for name in ended if (error := self.mailbox.error_of(name))]
        if ended != names and not errors:
            return
        record.set_aside(self._sweep.path, target)
        if errors:
            self.mailbox.fail(str(job.number), errors[0])
            return
        try:
            shards = [StoredRun(self.mailbox.run_folder(name)) for name in names]
            merge(job.config, shards, self.mailbox.folder / "merging", target)
        except DopplerError as error:
            log.warning("job %d failed: %s", job.number, error)
            self.mailbox.fail(str(job.number), str(error))

    @contextmanager
    def _reporting(self, units: list[str]) -> Iterator[None]:
        """A launcher returns only when all its units have ended, so a thread watches for each."""
        waiting, done = set(units), threading.Event()

        def report() -> None:
            is_last_look = False
            while not is_last_look:
                is_last_look = done.wait(_POLL_SECONDS * (1 + len(waiting) / 100))
                for unit in [unit for unit in units if unit in waiting and self.mailbox.has(unit, "ended")]:
                    waiting.remove(unit)
                    self._watcher.ended(unit, self.mailbox.error_of(unit))

        reporter = threading.Thread(target=report, name="doppler-sweep", daemon=True)
        reporter.start()
        try:
            yield
        finally:
            done.set()
            reporter.join()


def _disqualify(folder: Path, reasons: list[str]) -> None:
    """Its results stay until the job is done again, but no summary or report counts them."""
    record.write_error(folder, f"it is out of date: {'; '.join(reasons)}")


def _weights_key(config: Config[Any]) -> tuple[object, ...]:
    return checkpoint_key(config.model, config.seed) if config.model else ()
