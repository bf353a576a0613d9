"""What a run asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.results import Result


class Task(ABC):
    """Making one checks all of its input, before any weights load."""

    sample_count: int
    input_files: tuple[Path, ...] = ()

    @abstractmethod
    def run(self, model: LoadedModel) -> Iterator[str | Result]:
        """Results in order, each after any pieces of its text that are meant to be shown."""

    @abstractmethod
    def metrics(self, model: LoadedModel) -> dict[str, Any]:
        """The task's figures, once it has run."""
