"""A relaxation, in the terms that its CPU and GPU versions share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats
from doppler_engine.tasks.energy.config import AdamConfig, ClampConfig, DescentConfig, LoopConfig, StateDtype

State = NDArray[np.floating[Any]]
STORED_AS: dict[StateDtype, type[np.floating[Any]]] = {"f32": np.float32, "f16": np.float16}

# These fix the order of every sum, on both backends: a thread takes a quad of cells.
THREADS, QUAD = 64, 4
GROUP_CELLS = THREADS * QUAD


class Flag(IntFlag):
    MIRROR_X = 1
    MIRROR_Y = 2
    DIAGONAL = 4
    COUNT = 8
    CENTER = 16
    BINARIZE = 32


class Stop(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    STALLED = 2
    MAX_STEPS = 3
    NOT_FINITE = 4


class Terms(NamedTuple):
    """A number for each term of a board's energy."""

    symmetry: float
    count: float  # type: ignore[assignment]  # hides tuple.count
    center: float
    binarize: float


@dataclass(frozen=True)
class Quintel:
    """The energy of a board. A term whose flag is off adds nothing, whatever its weight."""

    size: int
    flags: Flag
    weights: Terms
    count_target: int
    center_target: float

    def __post_init__(self) -> None:
        if not isinstance(self.flags, Flag):
            raise TypeError(f"kernels take flags that were resolved from the rules, not {self.flags!r}")

    @property
    def cells(self) -> int:
        return self.size**2

    @property
    def count_share(self) -> float:
        """Taken from each cell before the sum: in f32, a sum of a million cells less its target keeps few digits.

        As a multiple of 1/256, it leaves the sum exact for a board of zeros and ones.
        """
        return round(256 * self.count_target / self.cells) / 256

    @property
    def count_remainder(self) -> float:
        return self.count_target - self.cells * self.count_share


@dataclass(frozen=True, eq=False)
class L2:
    """Each cell has the energy scale * (x - t)^2 / 2 and descends that. Their mean is what is reported."""

    cells: int
    target: State  # it repeats, if it is shorter than the state
    scale: float

    @property
    def mean_factor(self) -> float:
        """The factor that turns the sum of squares into the mean energy."""
        return self.scale / (2 * self.cells)


class L2Rows(L2):
    """An L2 energy whose state is rows as long as the target. `read_row_sums` gives each row's sums."""


@dataclass(frozen=True)
class RelaxationSpec:
    energy: Quintel | L2
    dtype: StateDtype
    optimizer: DescentConfig | AdamConfig
    clamp: ClampConfig | None
    loop: LoopConfig


class Progress(NamedTuple):
    energies: Floats  # one for each step since the last report, before that step's update
    components: Floats  # of the last of them; for a board, in the order of `Terms`
    stop: Stop


class Relaxation(ABC):
    """A state that descends an energy. A step evaluates the state, and then either stops or updates it."""

    kernel_digests: dict[str, str]
    device_bytes: int | None

    @abstractmethod
    def start(self, state: State) -> None:
        """Begin at step 0, from flat values of the spec's dtype."""

    @abstractmethod
    def advance(self) -> Progress:
        """Take `loop.readback_every` steps, or fewer if it stops. After a stop, only `start` goes on."""

    @abstractmethod
    def read_state(self) -> State: ...

    @abstractmethod
    def read_gradient(self) -> Floats:
        """The gradient at the state that was last evaluated."""

    @abstractmethod
    def read_row_sums(self) -> Floats:
        """For `L2Rows`: each row's squared distance from the target, and its dot product with it."""

    @abstractmethod
    def close(self) -> None: ...
