# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from typing import Literal

StateDtype = Literal["f32", "f16"]

@dataclass(frozen=True)
class SymmetryConfig:
    weight: float
    mirror_x: bool
    mirror_y: bool
    diagonal: bool

@dataclass(frozen=True)
class CountConfig:
    weight: float
    target: int | Literal["auto"]

@dataclass(frozen=True)
class CenterConfig:
    weight: float
    target: float

@dataclass(frozen=True)
class BinarizeConfig:
    weight: float

@dataclass(frozen=True)
class ClampConfig:
    min: float
    max: float

@dataclass(frozen=True)
class RandomValuesConfig:
    distribution: Literal["normal", "uniform"]
    scale: float

Values = RandomValuesConfig | Literal["zeros"] | tuple[float, ...]

@dataclass(frozen=True)
class DescentConfig:
    name: Literal["descent"]
    step_size: float

@dataclass(frozen=True)
class AdamConfig:
    name: Literal["adam"]
    step_size: float
    beta1: float
    beta2: float
    eps: float

@dataclass(frozen=True)
class StallConfig:
    steps: int
    min_decrease: float

@dataclass(frozen=True)
class LoopConfig:
    max_steps: int
    min_steps: int
    threshold: float | None
    stall: StallConfig | None
    history_every: int
    readback_every: int

@dataclass(frozen=True)
class QuintelConfig:
    name: Literal["quintel"]
    size: int
    symmetry: SymmetryConfig | None
    count: CountConfig | None
    center: CenterConfig | None
    binarize: BinarizeConfig | None
    clamp: ClampConfig | None
    initial: Values
    optimizer: DescentConfig | AdamConfig
    loop: LoopConfig

@dataclass(frozen=True)
class L2Config:
    name: Literal["l2"]
    shape: tuple[int, ...]
    scale: float
    target: Values
    initial: Values
    optimizer: DescentConfig | AdamConfig
    loop: LoopConfig

@dataclass(frozen=True)
class RowHeadConfig:
    name: Literal["row_head"]
    manifest: str
    head: Literal["main", "local", "tree", "consistency"]
    data: str
    activation: Literal["sigmoid", "linear"]
    steps: int
    step_size: float
    energy_scale: float

@dataclass(frozen=True)
class EnergyConfig(TaskConfig):
    name: Literal["energy"]
    dtype: StateDtype
    problem: QuintelConfig | L2Config | RowHeadConfig
