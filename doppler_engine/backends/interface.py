"""The seam between the engine and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.sampler import Merge
from doppler_engine.backends.step import Draws, Step
from doppler_engine.backends.training import AdamStep, Batch, TrainingCapacity
from doppler_engine.config.rules import MatrixFacts
from doppler_engine.config.sections import KernelsConfig, WgslKernelsConfig
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lora import Slot

# For each of a pool's arrays, a row for each page.
SavedPages = list[NDArray[Any]]
TEMPLATES = "templates"  # among a GPU's `kernel_digests`, that of their sources before any size is filled in


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    driver: str
    generation: str | None = None  # of its tensor cores, if it has any that we use


@dataclass(frozen=True)
class Memory:
    weight_bytes: int
    cache_bytes: int
    device_bytes: int | None
    # What one generated token reads: not the experts that it did not choose, nor an embedding that is not the head.
    weight_bytes_per_step: int

    @classmethod
    def total(cls, parts: Sequence["Memory"]) -> "Memory":
        """Of the plans of several models. The first is the one that decodes."""
        device_bytes = parts[0].device_bytes and sum(part.device_bytes or 0 for part in parts)
        weights, caches = sum(part.weight_bytes for part in parts), sum(part.cache_bytes for part in parts)
        return cls(weights, caches, device_bytes, parts[0].weight_bytes_per_step)


class Footprint(NamedTuple):
    """The bytes that a plan would take."""

    weights: int
    unloaded_weights: int  # those that the backend does not hold yet
    cache: int
    working: int
    oversize: int  # by how much its buffers exceed what a kernel can bind


class Timing(NamedTuple):
    """One kernel's run, in nanoseconds on the device's clock."""

    label: str
    variant: str
    start: int
    end: int
    matrix: MatrixFacts | None = None


class Observations(NamedTuple):
    readback: Floats  # [token, column]; the graph says what each column holds
    timings: list[Timing]  # empty unless the plan is traced


class Plan(ABC):
    """A graph compiled for a capacity. It owns all that it needs, and `str(plan)` lists what a step runs."""

    device: DeviceInfo
    memory: Memory
    kernel_digests: dict[str, str]
    max_in_flight: int
    observations: Observations  # of the step that was last collected

    @abstractmethod
    def submit(self, step: Step) -> None:
        """Start a step. It runs after those submitted before it."""

    @abstractmethod
    def collect(self) -> Draws:
        """Wait for the oldest step in flight."""

    @abstractmethod
    def hold(self, adaptations: Sequence[Adaptation]) -> None:
        """Later steps may use these and no others. After a failure, it still holds those that it held before."""

    @abstractmethod
    def read_logits(self) -> Floats:
        """The logits of the last step, which must have been collected."""

    @abstractmethod
    def logits_in_place(self) -> Any:
        """Those of the last step, in the form that this backend's `Merger` takes."""

    @abstractmethod
    def read_pages(self, pool: int, pages: Ints) -> SavedPages:
        """A copy on the host. No step may be in flight."""

    @abstractmethod
    def write_pages(self, pool: int, pages: Ints, saved: SavedPages) -> None:
        """Put such a copy back, into any pages, ahead of the next step."""

    @abstractmethod
    def take_over(self, smaller: Self) -> None:
        """Copy all that its sequences and its cache hold. It has the same graph, and no step in flight."""

    @abstractmethod
    def close(self) -> None: ...


class Merger(ABC):
    """Draws the tokens of ensembles, from the logits of any plans on its device."""

    kernel_digests: dict[str, str]
    device_bytes: int

    @abstractmethod
    def seat(self, logits: Any, seats: Mapping[int, int]) -> None:
        """Keep some rows of a plan's logits, each at its seat."""

    @abstractmethod
    def draw(self, step: Step, merges: Sequence[Merge]) -> Draws:
        """The step has an output for each merge, and computes nothing else. There are no more terms than seats."""

    @abstractmethod
    def close(self) -> None: ...


class Trainer(ABC):
    """A training graph compiled for a capacity. Every slot starts as zeros."""

    device: DeviceInfo
    memory: Memory
    kernel_digests: dict[str, str]

    @abstractmethod
    def losses(self, batch: Batch, learns: bool) -> Floats:
        """Of each output. If it learns, it adds the gradient of their sum to `gradients`."""

    @abstractmethod
    def update(self, step: AdamStep) -> float:
        """Moves the parameters and clears the gradients. Gives the scaled gradient's norm before clipping."""

    @abstractmethod
    def read(self, slot: Slot) -> Floats: ...

    @abstractmethod
    def write(self, slot: Slot, values: Floats) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    """Holds weights, so that several plans can share one load of them."""

    device: DeviceInfo
    is_on_host: bool  # its memory is the host's

    @abstractmethod
    def compile(self, graph: Graph, capacity: Capacity, run_ahead: int) -> Plan: ...

    @abstractmethod
    def footprint(self, graph: Graph, capacity: Capacity) -> Footprint:
        """It allocates nothing and reads no matrix."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """None if the device cannot tell."""

    @abstractmethod
    def merger(self, seating: Seating, capacity: Capacity) -> Merger: ...

    @abstractmethod
    def trainer(self, graph: TrainingGraph, capacity: TrainingCapacity) -> Trainer: ...

    def adopt(self, kernels: KernelsConfig | None) -> bool:
        """Compile with other kernels from now on, if the loaded weights suit them."""
        return False

    @abstractmethod
    def close(self) -> None: ...


def required_features(kernels: WgslKernelsConfig) -> frozenset[str]:
    return frozenset([*kernels.requires, *("shader-f64", "shader-int64") * (kernels.fma == "software")])
