"""A sweep's units as tasks of Slurm job arrays: submitting them, and following each to its own end.

Each array has a unique job name, and a manifest of that name which lists its units. The manifest is written first, so
a later process finds every task in the queue, at whatever point this one was killed.
"""

import json
import logging
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from doppler_engine.arrays import ceil_div
from doppler_engine.config.root import Config
from doppler_engine.config.sections import SlurmLauncherConfig
from doppler_engine.errors import refuse
from doppler_engine.experiments.sweep import slurm
from doppler_engine.experiments.sweep.launchers import Launcher, Units
from doppler_engine.experiments.sweep.mailbox import Mailbox
from doppler_engine.experiments.sweep.slurm import ArrayTask, QueueEntry, SlurmError
from doppler_engine.storage import write_json, writing

log = logging.getLogger(__name__)

# The controller serves everyone, so it is asked less often the longer a sweep lasts.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_FILE_LAG_SECONDS = 90  # NFS may hide another node's new file for a minute
_WARNING_SECONDS = 10  # before the time limit; Slurm may warn half a minute earlier
_NEVER_STARTS = ("JobHeld", "held", "PartitionConfig", "PartitionTimeLimit", "PerJob")  # in a reason for waiting
_CURES = {"TIMEOUT": "launcher.timeout_min", "OUT_OF_MEMORY": "launcher.mem_gb"}


def require_slurm() -> None:
    if missing := [command for command in slurm.COMMANDS if not shutil.which(command)]:
        raise refuse("launcher", f"submitit_slurm needs Slurm's {', '.join(missing)}; start it on a login node")


@dataclass
class Submission:
    task: ArrayTask
    progress: int  # what its unit had saved before
    was_ending: bool = False  # it was on its way out of the queue when this process found it
    gone_since: float | None = None


class SlurmLauncher(Launcher):
    def __init__(self, mailbox: Mailbox, settings: SlurmLauncherConfig, detach: bool) -> None:
        super().__init__(mailbox)
        self._settings = settings
        self._detach = detach
        self._folder = mailbox.folder / "slurm"
        self._sweep = str(mailbox.sweep.resolve())
        self._largest_array = slurm.largest_array()
        manifests = {path.stem: json.loads(path.read_text()) for path in self._folder.glob("doppler-*.json")}
        # A copy of a sweep's folder has the original's manifests.
        self._arrays = {name: each["units"] for name, each in manifests.items() if each["sweep"] == self._sweep}
        self._inherited = set(self._arrays)
        self._queue = self._own_queue()
        self._submitted = {
            unit: Submission(task, mailbox.progress(unit), was_ending=entry.state == "COMPLETING")
            for task, entry in self._queue.items()
            if entry.is_live
            and task.number is not None
            and not mailbox.has_ended(unit := self._arrays[task.array][task.number])
        }

    def has_queued(self, unit: str) -> bool:
        return unit in self._submitted

    def run(self, units: Units) -> Iterator[str]:
        waiting, began, next_look = dict(units), time.monotonic(), 0.0
        if self._detach:
            self._submit(waiting)
            if held_back := len(self._unsubmitted(waiting)):
                log.warning("%d of the jobs have to wait for room in the queue; --resume submits them", held_back)
            return
        while waiting:
            if (now := time.monotonic()) >= next_look:
                next_look = now + min(max((now - began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                self._attend(waiting)
            for unit in [unit for unit in waiting if self.mailbox.has_ended(unit)]:
                self._submitted.pop(unit, None)
                del waiting[unit]
                yield unit
            time.sleep(_SHORTEST_PAUSE * (1 + len(waiting) / 100) * bool(waiting))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Ctrl-C cancels all the sweep's tasks. An error spares those that an earlier process left in the queue."""
        spared = () if kind is KeyboardInterrupt else self._inherited
        try:
            if kind:
                self._cancel([entry for task, entry in self._own_queue().items() if task.array not in spared])
        except SlurmError as error:
            log.warning("the sweep's tasks may still be in Slurm's queue: %s", error)

    def _own_queue(self) -> dict[ArrayTask, QueueEntry]:
        return {task: entry for task, entry in slurm.queue() if task.array in self._arrays}

    def _cancel(self, entries: list[QueueEntry], *options: str) -> None:
        if arrays := sorted({entry.array_id for entry in entries if entry.is_live}):
            slurm.call("scancel", "--quiet", *options, *arrays)

    def _attend(self, waiting: Units) -> None:
        """Settle each task that left the queue without an outcome, and submit what is not in it."""
        try:
            self._queue = self._own_queue()
            if self.mailbox.is_stopped:
                self._cancel([each for each in self._queue.values() if each.state == "PENDING"], "--state=PENDING")
        except SlurmError as error:
            log.warning("%s; the sweep goes on waiting", error)
            return
        for unit in [unit for unit in waiting if unit in self._submitted and not self.mailbox.has_ended(unit)]:
            self._settle(unit, self._submitted[unit])
        for unit in self._submitted.keys() - waiting.keys():  # of a later batch of a search, which will see to them
            if not ((entry := self._queue.get(self._submitted[unit].task)) and entry.is_live):
                del self._submitted[unit]
        if self.mailbox.is_stopped:
            for unit in self._unsubmitted(waiting):
                del waiting[unit]
        else:
            self._submit(waiting)

    def _unsubmitted(self, waiting: Units) -> list[str]:
        return [unit for unit in waiting if unit not in self._submitted and not self.mailbox.has_ended(unit)]

    def _settle(self, unit: str, submission: Submission) -> None:
        entry = self._queue.get(submission.task) or self._queue.get(submission.task._replace(number=None))
        if entry and entry.is_live:
            submission.was_ending &= entry.state == "COMPLETING"
            if entry.state == "PENDING" and any(word in entry.reason for word in _NEVER_STARTS):
                log.warning("Slurm will not start array %s as things stand: %s", entry.array_id, entry.reason)
            return
        state, is_stopped = entry.state if entry else "no longer listed", self.mailbox.is_stopped
        if (entry is None or state == "COMPLETED") and not (is_stopped or submission.was_ending):
            submission.gone_since = submission.gone_since or time.monotonic()
            if time.monotonic() < submission.gone_since + _FILE_LAG_SECONDS:
                return
        del self._submitted[unit]
        if is_stopped:
            return
        got_further = self.mailbox.progress(unit) > submission.progress
        if submission.was_ending or state == "PREEMPTED" or (got_further and state != "CANCELLED"):
            log.info("job %s is submitted again, and goes on from its last sample (Slurm: %s)", unit, state)
            return
        cure = f"; --resume can take a higher {_CURES[state]}" if state in _CURES else ""
        output = self._folder / f"{submission.task.array}_{submission.task.number}.log"
        evidence = f"; see {output}" if output.exists() else ""
        self.mailbox.end(unit, f"its task was lost (Slurm: {state}){evidence}{cure}")

    def _submit(self, waiting: Units) -> None:
        """What does not fit `workers` or the user's quota is held back for a later call."""
        size = self._largest_array
        while units := self._unsubmitted(waiting):
            if self._submitted:  # Slurm cannot count new arrays against the limits of those in the queue
                units = units[: max(0, self._settings.workers - len(self._submitted))]
            try:
                self._submit_arrays({unit: self._gpus_of(waiting[unit]) for unit in units}, size)
                return
            except SlurmError as error:
                if not slurm.is_over_quota(error):
                    raise
                if size := min(size, len(units)) // 2:
                    continue
                if self._submitted or any(entry.is_live for entry in self._queue.values()):
                    return
                raise

    def _gpus_of(self, config: Config[Any]) -> int | None:
        if config.backend.name == "numpy" and self._settings.gpus_per_node:
            log.info("jobs with backend=numpy reserve no GPU")
            return None
        return self._settings.gpus_per_node

    def _submit_arrays(self, gpus: dict[str, int | None], size: int) -> None:
        """Slurm limits the running tasks of each array alone. So arrays wait in lanes, which share out `workers`."""
        groups = [[unit for unit in gpus if gpus[unit] == count] for count in dict.fromkeys(gpus.values())]
        arrays = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
        workers = self._settings.workers
        if len(gpus) <= workers:
            for units in arrays:
                self._submit_array(units, gpus[units[0]], len(units), None)
            return
        lanes = ceil_div(workers, size)
        for lane in range(lanes):
            ahead = None
            for units in arrays[lane::lanes]:
                ahead = self._submit_array(units, gpus[units[0]], ceil_div(workers - lane, lanes), ahead)

    def _submit_array(self, units: list[str], gpus: int | None, at_once: int, ahead: str | None) -> str:
        settings, mailbox, name = self._settings, self.mailbox, f"doppler-{secrets.token_hex(4)}"
        manifest = self._folder / f"{name}.json"
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        flags = {"stops_on_failure": mailbox.stops_on_failure, "reserves_gpu": gpus is not None}
        write_json(manifest, {"sweep": self._sweep, "units": units, **flags})
        self._arrays[name] = units
        submissions = {unit: Submission(ArrayTask(name, n), mailbox.progress(unit)) for n, unit in enumerate(units)}
        options: dict[str, object] = {
            "job-name": name,
            "array": f"0-{len(units) - 1}%{at_once}",
            "dependency": ahead and f"afterany:{ahead}",
            "nodes": 1,
            "cpus-per-task": settings.cpus_per_task,
            "gpus-per-node": gpus,
            "mem": f"{settings.mem_gb}G",
            "time": settings.timeout_min,
            "signal": f"B:USR1@{_WARNING_SECONDS}",
            "partition": settings.partition,
            "account": settings.account,
            "qos": settings.qos,
            "constraint": settings.constraint,
            "output": str(self._folder).replace("%", "%%") + "/%x_%a.log",
            "open-mode": "append",
        }
        command = shlex.join([sys.executable, "-P", "-m", f"{__package__}.slurm_task", str(manifest)])
        # Python inherits that the warning is ignored, until it is ready for it.
        script = f"#!/bin/sh\ntrap '' USR1\nexec {command}\n"
        array_id = slurm.submit(options, script)
        self._submitted |= submissions
        log.info("submitted Slurm array %s, of %d tasks", array_id, len(units))
        return array_id
