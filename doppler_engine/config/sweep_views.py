"""Frozen, typed views of a sweep's own settings. None of them changes a job's results."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class GridConfig:
    grid: Mapping[str, Any]
    paired: Mapping[str, Any]
    shards: int
    on_failure: Literal["continue", "stop"]


@dataclass(frozen=True)
class BasicLauncherConfig:
    name: Literal["basic"]


@dataclass(frozen=True)
class JoblibLauncherConfig:
    name: Literal["joblib"]
    workers: int


@dataclass(frozen=True)
class LocalSubmititLauncherConfig:
    name: Literal["submitit_local"]
    workers: int
    timeout_min: int


@dataclass(frozen=True)
class SlurmLauncherConfig:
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
class GridSweeperConfig:
    name: Literal["grid"]


@dataclass(frozen=True)
class OptunaSweeperConfig:
    name: Literal["optuna"]
    metric: str
    direction: Literal["minimize", "maximize"]
    trials: int
    batch: int
    sampler: Literal["tpe", "random"]
    seed: int


LauncherConfig = BasicLauncherConfig | JoblibLauncherConfig | LocalSubmititLauncherConfig | SlurmLauncherConfig


@dataclass(frozen=True)
class SweepConfig:
    sweep: GridConfig
    launcher: LauncherConfig
    sweeper: GridSweeperConfig | OptunaSweeperConfig
