"""Where a model's settings, tokenizer and tensors come from."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from doppler_engine.artifacts.mxfp4 import join_mxfp4
from doppler_engine.artifacts.safetensors import read_safetensors
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError
from doppler_engine.textfile import read_json_object, read_text

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
)


class Checkpoint(ABC):
    """Small files are at hand once it is open. Weights are fetched only when a tensor is asked for."""

    def __init__(self, source: str, commit: str | None) -> None:
        self.source = source
        self.commit = commit
        self.files_read: list[Path] = []

    def forget_reads(self) -> None:
        """Start `files_read` anew, for the next run on this checkpoint."""
        self.files_read.clear()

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


class FolderCheckpoint(Checkpoint):
    def __init__(self, source: str, commit: str | None, folder: Path) -> None:
        super().__init__(source, commit)
        self.folder = folder
        if not (folder / "config.json").is_file():
            raise InputError(f"{source} has no config.json; a checkpoint needs that and safetensors files")

    def forget_reads(self) -> None:
        # Which of these a run reads depends on its `auto` values. They all count, so that its saved config agrees.
        self.files_read = [path for name in SMALL_FILES if (path := self.folder / name).is_file()]

    def _use(self, name: str) -> Path | None:
        path = self.folder / name
        if not path.is_file():
            return None
        if path not in self.files_read:
            self.files_read.append(path)
        return path

    def text(self, name: str) -> str | None:
        return read_text(path) if (path := self._use(name)) else None

    def json(self, name: str) -> dict[str, Any]:
        return read_json_object(path) if (path := self._use(name)) else {}

    def tensor_names(self) -> set[str]:
        names = set(self._tensors)
        for file in self._weight_files():  # they count as read even if an earlier run opened them
            self._use(file)
        return names

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise InputError(f"{self.source} lacks the tensor {name}")
        if (tensor := self._tensors[name]).shape != shape:
            raise InputError(
                f"{self.source}: {name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.format == "u8":
            raise InputError(f"{self.source}: {name} is stored as bytes, which are no weights")
        return tensor

    def _fetch(self, names: list[str]) -> None:
        """A local folder has nothing to fetch."""

    def _weight_files(self) -> list[str]:
        if (self.folder / _SINGLE).is_file() or not (index := self.json(_INDEX)):
            return [_SINGLE]
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise InputError(f"{self.folder / _INDEX} has no weight_map from tensors to files")
        names = sorted(set(shards.values()))
        for name in names:
            if "\\" in name or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise InputError(f"{self.folder / _INDEX} names {name}, which is outside the checkpoint's folder")
        return names

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        names = self._weight_files()
        self._fetch(names)
        tensors: dict[str, Tensor] = {}
        for name in names:
            if (path := self._use(name)) is None:
                advice = "; only safetensors weights are read, never pickles" if name == _SINGLE else ""
                raise InputError(f"{self.source} lacks the file {name}{advice}")
            shard = read_safetensors(path)
            if repeated := sorted(shard.keys() & tensors.keys()):
                raise InputError(f"{path} holds {repeated[0]}, which another shard holds too")
            tensors |= shard
        return join_mxfp4(tensors)


class HubCheckpoint(FolderCheckpoint):
    def __init__(self, repository: str, revision: str) -> None:
        folder = _snapshot(repository, revision, list(SMALL_FILES))
        super().__init__(repository, folder.name, folder)

    def _fetch(self, names: list[str]) -> None:
        _snapshot(self.source, self.folder.name, names)


def _snapshot(repository: str, revision: str, names: list[str]) -> Path:
    from doppler_engine.artifacts.hub import fetch  # slow to import, and a folder does not need it

    return fetch(repository, revision, names)
