"""Running a batch of frozen jobs: skip the finished, launch the rest, and join their shards."""

import logging
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.sources import checkpoint_key
from doppler_engine.config.load import relocated
from doppler_engine.config.root import Config
from doppler_engine.config.sections import ShardConfig
from doppler_engine.errors import DopplerError, InputError
from doppler_engine.experiments.receipt import IS_MISSING, earlier_release
from doppler_engine.experiments.store import StoredRun
from doppler_engine.experiments.sweep import record
from doppler_engine.experiments.sweep.launchers import Launcher
from doppler_engine.experiments.sweep.merge import merge, with_shard
from doppler_engine.experiments.sweep.worker import is_done, staleness

log = logging.getLogger(__name__)


class JobRunner:
    def __init__(self, sweep: record.SweepRecord, watcher: record.SweepWatcher, launcher: Launcher) -> None:
        self._sweep = sweep
        self._watcher = watcher
        self._earlier_release: str | None = None
        self._launcher = launcher
        self.mailbox = launcher.mailbox

    def run(self, jobs: list[record.Job]) -> list[record.Job]:
        """Returns those that were not finished before."""
        pending = [job for job in jobs if self._launcher.has_queued(str(job.number)) or not self._is_finished(job)]
        if pending and self._earlier_release:
            log.warning(
                "the jobs that %s finished are kept, so this sweep mixes two arithmetics", self._earlier_release
            )
        # Jobs that share weights run side by side, so that a process loads them once.
        keys = {job.number: (_weights_key(job.config), job.config.backend, job.config.kernels) for job in pending}
        order = {key: place for place, key in enumerate(dict.fromkeys(keys.values()))}
        units = {
            name: config
            for job in sorted(pending, key=lambda job: (order[keys[job.number]], _sites_key(job.config)))
            for name, config in self._units(job).items()
        }
        is_sharded = self._sweep.settings.sweep.shards > 1
        for name in [name for name in units if not self._launcher.has_queued(name)]:
            self.mailbox.post(name, units[name], relocated(units[name], self._sweep.locate))
            if is_sharded and is_done(self.mailbox.run_folder(name), units[name]):
                self.mailbox.end(name, None)
                self._watcher.ended(name, None)
                del units[name]
        for name in self._launcher.run(units):
            self._watcher.ended(name, self.mailbox.error_of(name))
        for job in pending if is_sharded else ():
            self._merge(job)
        return pending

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

    def _merge(self, job: record.Job) -> None:
        names, target = list(self._units(job)), self._sweep.folder(job)
        ended = [name for name in names if self.mailbox.has_ended(name)]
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


def _disqualify(folder: Path, reasons: list[str]) -> None:
    """Its results stay until the job is done again, but no summary or report counts them."""
    record.write_error(folder, f"it is out of date: {'; '.join(reasons)}")


def _sites_key(config: Config[Any]) -> list[tuple[str, tuple[int, ...]]]:
    """Jobs that intervene in the same places share a plan, and with it the prefix cache."""
    return [(each.stage, each.layers or ()) for each in config.interventions]


def _weights_key(config: Config[Any]) -> tuple[object, ...]:
    return checkpoint_key(config.model, config.seed) if config.model else ()
