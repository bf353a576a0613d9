"""What a run asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.results import Outcome


class Task(ABC):
    """Making one checks all of its input, before any weights load."""

    sample_count: int
    input_files: tuple[Path, ...] = ()

    @abstractmethod
    def run(self, model: LoadedModel, wanted: range) -> Iterator[str | Outcome]:
        """The `wanted` lines of results.jsonl in order, each after any pieces of its text that are to be shown."""

    def work_done(self, model: LoadedModel) -> dict[str, Any]:
        """Token counts and speeds, once it has run."""
        meter = model.batcher.meter
        return {**meter.counts(), **model.speeds(meter)}
