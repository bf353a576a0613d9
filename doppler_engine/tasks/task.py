"""What a run asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.backends.interface import DeviceInfo, Memory
from doppler_engine.config.root import Config
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.engine.results import Row
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model_cache import Residence


@dataclass(frozen=True)
class Loaded:
    """What a task runs on, for the receipt."""

    device: DeviceInfo
    kernel_digests: dict[str, str]
    files: dict[Path, str]  # all that it reads, each with its role
    observer: Observer | None


class Task(ABC):
    """Making one decides every `auto` and checks all of its input, before any weights load."""

    config: Config  # resolved
    decisions: Decisions
    sample_count: int  # the lines of results.jsonl
    outputs: tuple[str, ...] = ()  # further files that it leaves in the run folder

    @abstractmethod
    def load(self, residence: Residence) -> Loaded:
        """All that it loads belongs to the residence, which frees it."""

    @abstractmethod
    def run(self, wanted: range, folder: Path | None) -> Iterator[str | Row]:
        """The `wanted` lines in order, each after any pieces of its text that are to be shown.

        The folder may hold what an attempt that broke off has left. A replay has none, and writes nothing.
        """

    def recall(self, kept: Iterable[Row]) -> None:  # noqa: B027
        """Sees the lines that a resumed run keeps, for a task whose later lines follow from them."""

    def documents(self, results: Iterable[Row]) -> dict[str, str]:
        """The text of those `outputs` that follow from the results, for the run to write."""
        return {}

    @abstractmethod
    def metrics(self, results: Iterable[Row]) -> dict[str, Any]:
        """Once it has run. Figures of quality come from the results alone, so a resumed run has the same."""


def loading_figures(seconds: float, weights_reused: bool, memory: Memory) -> dict[str, Any]:
    return {
        "load_seconds": seconds,
        "weights_reused": weights_reused,
        "weight_bytes": memory.weight_bytes,
        "cache_bytes": memory.cache_bytes,
        "peak_device_bytes": memory.device_bytes,
    }
