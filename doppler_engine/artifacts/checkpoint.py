"""The interface of a checkpoint. Every format presents its config, tokenizer and tensors as Transformers does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.tensor import Tensor

# Two of the values of `layer_types` in config.json.
FULL, SLIDING = "full_attention", "sliding_attention"


class Checkpoint(ABC):
    """A model's files. Small ones are available once it is open; weights are fetched on first use."""

    def __init__(self, source: str, commit: str | None) -> None:
        self.source = source
        self.commit = commit
        self.files_read: list[Path] = []
        self.template_name: str | None = None  # of a chat template that it names and does not hold
        self.quantizer: Callable[[Tensor, str], Tensor] | None = None  # given a tensor and its name

    def forget_reads(self) -> None:
        """Start `files_read` anew, for the next run on this checkpoint."""
        self.files_read.clear()

    def file(self, name: str) -> Path | None:
        """The path of a small binary file, or None if the checkpoint has no such file."""
        return None

    @abstractmethod
    def text(self, name: str) -> str | None:
        """A small file's content, or None if the checkpoint has no such file."""

    @abstractmethod
    def json(self, name: str) -> dict[str, Any]:
        """A small JSON file's content, empty if the checkpoint has no such file."""

    @abstractmethod
    def tensor_names(self) -> set[str]:
        """The names of the stored tensors. A model must use or explicitly ignore each one."""

    def is_zero_vector(self, name: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        original = self._original(name, shape)
        return self.quantizer(original, name) if self.quantizer else original

    @abstractmethod
    def _original(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


def stated_template(tokenizer_config: dict[str, Any]) -> str | None:
    """Its chat template, or the default one of several."""
    source = tokenizer_config.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    return source if isinstance(source, str) else None
