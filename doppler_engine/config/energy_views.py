"""The views of task=energy."""

from dataclasses import dataclass
from typing import Literal

StateDtype = Literal["f32", "f16"]


@dataclass(frozen=True)
class RandomValues:
    distribution: Literal["normal", "uniform"]
    scale: float


Values = RandomValues | Literal["zeros"] | tuple[float, ...]


@dataclass(frozen=True)
class Descent:
    name: Literal["descent"]
    step_size: float


@dataclass(frozen=True)
class Adam:
    name: Literal["adam"]
    step_size: float
    beta1: float
    beta2: float
    eps: float


@dataclass(frozen=True)
class Stall:
    steps: int
    min_decrease: float


@dataclass(frozen=True)
class Loop:
    max_steps: int
    min_steps: int
    threshold: float | None
    stall: Stall | None
    history_every: int
    readback_every: int


@dataclass(frozen=True)
class Symmetry:
    weight: float
    mirror_x: bool
    mirror_y: bool
    diagonal: bool


@dataclass(frozen=True)
class Count:
    weight: float
    target: int | Literal["auto"]


@dataclass(frozen=True)
class Center:
    weight: float
    target: float


@dataclass(frozen=True)
class Binarize:
    weight: float


@dataclass(frozen=True)
class Clamp:
    min: float
    max: float


@dataclass(frozen=True)
class QuintelProblem:
    name: Literal["quintel"]
    size: int
    symmetry: Symmetry | None
    count: Count | None
    center: Center | None
    binarize: Binarize | None
    clamp: Clamp | None
    initial: Values
    optimizer: Descent | Adam
    loop: Loop


@dataclass(frozen=True)
class L2Problem:
    name: Literal["l2"]
    shape: tuple[int, ...]
    scale: float
    target: Values
    initial: Values
    optimizer: Descent | Adam
    loop: Loop


@dataclass(frozen=True)
class RowHeadProblem:
    name: Literal["row_head"]
    manifest: str
    head: Literal["main", "local", "tree", "consistency"]
    data: str
    activation: Literal["sigmoid", "linear"]
    steps: int
    step_size: float
    energy_scale: float


@dataclass(frozen=True)
class EnergyTask:
    name: Literal["energy"]
    dtype: StateDtype
    problem: QuintelProblem | L2Problem | RowHeadProblem
