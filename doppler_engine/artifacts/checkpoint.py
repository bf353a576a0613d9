"""Where a model's settings, tokenizer and tensors come from. Whatever the format, they are as in Transformers."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.tensor import Tensor

# Two of the values of `layer_types` in config.json.
FULL, SLIDING = "full_attention", "sliding_attention"


class Checkpoint(ABC):
    """Small files are at hand once it is open. Weights are fetched only when a tensor is asked for."""

    def __init__(self, source: str, commit: str | None) -> None:
        self.source = source
        self.commit = commit
        self.files_read: list[Path] = []
        self.template_name: str | None = None  # of a chat template that it names and does not hold

    def forget_reads(self) -> None:
        """Start `files_read` anew, for the next run on this checkpoint."""
        self.files_read.clear()

    def file(self, name: str) -> Path | None:
        """A small file that is not text, or None if the checkpoint has no such file."""
        return None

    @abstractmethod
    def text(self, name: str) -> str | None:
        """A small file's content, or None if the checkpoint has no such file."""

    @abstractmethod
    def json(self, name: str) -> dict[str, Any]:
        """A small JSON file's content, empty if the checkpoint has no such file."""

    @abstractmethod
    def tensor_names(self) -> set[str]:
        """The tensors that are stored, each of which a model must account for."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor: ...
