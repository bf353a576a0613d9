"""Frozen, typed views of a sweep's own settings. None of them changes a job's results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Sweep:
    grid: Mapping[str, Any]
    paired: Mapping[str, Any]
    shards: int
    on_failure: Literal["continue", "stop"]


@dataclass(frozen=True)
class BasicLauncher:
    name: Literal["basic"]


@dataclass(frozen=True)
class JoblibLauncher:
    name: Literal["joblib"]
    workers: int


@dataclass(frozen=True)
class LocalSubmititLauncher:
    name: Literal["submitit_local"]
    workers: int
    timeout_min: int


@dataclass(frozen=True)
class SlurmLauncher:
    name: Literal["submitit_slurm"]
    workers: int
    timeout_min: int
    cpus_per_task: int
    gpus_per_node: int | None
    mem_gb: int
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None


@dataclass(frozen=True)
class GridSweeper:
    name: Literal["grid"]


@dataclass(frozen=True)
class OptunaSweeper:
    name: Literal["optuna"]
    metric: str
    direction: Literal["minimize", "maximize"]
    trials: int
    batch: int
    sampler: Literal["tpe", "random"]
    seed: int


Launcher = BasicLauncher | JoblibLauncher | LocalSubmititLauncher | SlurmLauncher


@dataclass(frozen=True)
class SweepSettings:
    sweep: Sweep
    launcher: Launcher
    sweeper: GridSweeper | OptunaSweeper
