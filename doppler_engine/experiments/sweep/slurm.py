"""Slurm's commands. We call them ourselves, since submitit learns a task's fate only from an accounting database."""

import os
import re
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from doppler_engine.errors import RunError
from doppler_engine.loading.allocation import ALLOCATION_VARIABLES

COMMANDS = ("sbatch", "scancel", "scontrol", "squeue")
_FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)


class SlurmError(RunError):
    """One of Slurm's commands failed."""


class ArrayTask(NamedTuple):
    array: str  # the array's job name
    number: int | None  # None for all that were cancelled together before they started


class QueueEntry(NamedTuple):
    array_id: str
    state: str
    reason: str  # why it waits

    @property
    def is_live(self) -> bool:
        return self.state not in _FINAL_STATES


def call(*command: str, script: str = "") -> str:
    # A user's settings for squeue would hide our tasks, and this shell's GPUs are not those of a new job.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCANCEL_")) and name not in ALLOCATION_VARIABLES
    }
    process = subprocess.run(
        command, input=script, env=environment, capture_output=True, encoding="utf-8", errors="replace", check=False
    )
    if process.returncode:
        raise SlurmError(f"{command[0]} failed: {'; '.join(process.stderr.strip().splitlines())}")
    return process.stdout


def submit(options: dict[str, object], script: str) -> str:
    """Returns the job's id. An option that is None is left to the cluster."""
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return call("sbatch", "--parsable", "--requeue", *flags, script=script).splitlines()[-1].partition(";")[0]


def is_over_quota(error: SlurmError) -> bool:
    """Whether the account or the QOS allows no more jobs in the queue."""
    return "MaxSubmit" in str(error) or "GrpSubmit" in str(error)


def largest_array() -> int:
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", call("scontrol", "show", "config"))
    if not (limit := min(map(int, limits), default=0)):
        raise SlurmError("this cluster allows no job arrays; in an allocation, use launcher=joblib")
    return limit


def queue() -> Iterator[tuple[ArrayTask, QueueEntry]]:
    """This user's array tasks. One that has ended stays listed for some minutes."""
    options = ("--all", "--array", "--noheader", "--states=all", f"--user={os.getuid()}", "--format=%F|%K|%T|%r|%j")
    for line in call("squeue", *options).splitlines():
        if listed := re.fullmatch(r"(\d+)\|(\d+|N/A)\|(\w+)\|(.*)\|(.*)", line):
            array_id, number, state, reason, name = listed.groups()
            yield ArrayTask(name, None if number == "N/A" else int(number)), QueueEntry(array_id, state, reason)
