"""What all checkpoints on disk have in common: a manifest, and files that are held to it before they are used."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.digests import Digests, examine, size_fault
from doppler_engine.artifacts.file_tensor import open_tensor
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.manifest import ListedFile, Manifest
from doppler_engine.artifacts.rdrr.document import MANIFEST, Document
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.artifacts.views import join_mxfp4
from doppler_engine.errors import InputError
from doppler_engine.textfile import read_json_object, read_text

log = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SETTINGS_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
SMALL_FILES = (*SETTINGS_FILES, *TOKENIZER_FILES, INDEX)
# Read only where there is no tokenizer.json.
OLDER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")


class StoredCheckpoint(Checkpoint):
    """`stored` is the manifest.json that covers it, if any. Without `digests`, no digest is checked."""

    def __init__(self, folder: Folder, stored: Document | None, digests: Digests | None) -> None:
        super().__init__(folder.source, folder.commit)
        self.folder = folder
        self.stored = stored
        self._digests = digests
        self._listed = {file.name: file for file in stored.manifest.files} if stored else {}
        if stored and digests and stored.faults:
            raise _refusal(stored.faults)

    @abstractmethod
    def _describe(self) -> Manifest:
        """Fetch the weights and read their headers."""

    def _arranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The stored tensors as Transformers has them."""
        return join_mxfp4(tensors)

    @cached_property
    def manifest(self) -> Manifest:
        return self._describe()

    def auxiliary_files(self) -> tuple[ListedFile, ...]:
        names = list(SMALL_FILES)
        if not self.folder.has("tokenizer.json"):
            self.folder.fetch(OLDER_TOKENIZER_FILES)
            names += OLDER_TOKENIZER_FILES
        present = {self.listing(name) for name in names if self.folder.has(name)}
        return tuple(sorted(present.union(self.stored.manifest.auxiliary if self.stored else ())))

    def listing(self, name: str) -> ListedFile:
        return self._listed.get(name) or self.folder.listing(name)

    def unlisted(self, files: Sequence[ListedFile]) -> list[str]:
        """A fault for each file that has appeared beside a manifest which listed all that there were."""
        names = [file.name for file in files if file.name not in self._listed]
        is_complete = self.stored and self.stored.is_sealed
        return [f"{self.folder.path / name} is not in the {MANIFEST} beside it" for name in names if is_complete]

    def forget_reads(self) -> None:
        # Which of these a run reads depends on its `auto` values. They all count, so that its saved config agrees.
        self.files_read.clear()
        self._note_read(*(file.name for file in self._auxiliary))

    def file(self, name: str) -> Path | None:
        return self.folder.path / name if any(file.name == name for file in self._auxiliary) else None

    def text(self, name: str) -> str | None:
        return read_text(path) if (path := self.file(name)) else None

    def json(self, name: str) -> dict[str, Any]:
        return read_json_object(path) if (path := self.file(name)) else {}

    def tensor_names(self) -> set[str]:
        names, weights = set(self.tensors), self.manifest.weights
        self._note_read(*(file.name for file in weights))  # even if an earlier run opened them
        if not any(file.digest for file in weights):
            log.info("%s states no digests to verify it by; `doppler manifest` records them", self.source)
        elif not self._digests:
            log.warning("%s is not verified, since model.verify is false", self.source)
        return names

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"{self.source} lacks the tensor {name}")
        if (tensor := self.tensors[name]).shape != shape:
            raise InputError(
                f"{self.source}: {name} has the shape {list(tensor.shape)}, but its settings imply {list(shape)}"
            )
        if tensor.format == "u8":
            raise InputError(f"{self.source}: {name} is stored as bytes, which are no weights")
        return tensor

    def stored_tensors(self) -> dict[str, Tensor]:
        """Under their names in the files, and not yet verified."""
        return {name: open_tensor(name, entry, self.folder.path) for name, entry in self.manifest.tensors.items()}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        stored = self.stored_tensors()
        self._admit(self.manifest.weights)
        entries = self.manifest.tensors
        decoded = {entries[name].dtype for name, tensor in stored.items() if tensor.format == "f32"} - {"F32"}
        if decoded:
            log.info("%s: tensors in %s are decoded to f32 at load", self.source, ", ".join(sorted(decoded)))
        return self._arranged(stored)

    @cached_property
    def _auxiliary(self) -> tuple[ListedFile, ...]:
        files = self.auxiliary_files()
        self.folder.fetch([file.name for file in files])
        self._admit(files)
        return files

    def _admit(self, files: Sequence[ListedFile]) -> None:
        for file in files:
            if file.name in self._listed:
                self.folder.refuse_link_out(file.name)
            # A small file may be edited on purpose, with model.verify off. Weights of another size cannot be read.
            if (fault := size_fault(self.folder, file)) and self._holds_weights(file):
                raise InputError(fault)
        if self._digests:
            findings = examine(self.folder, [file for file in files if file.digest], self._digests)
            if faults := [finding.fault for finding in findings if finding.fault] + self.unlisted(files):
                raise _refusal(faults)

    def _holds_weights(self, file: ListedFile) -> bool:
        return self.stored is not None and file in self.stored.manifest.weights

    def _note_read(self, *names: str) -> None:
        self.files_read += [path for name in names if (path := self.folder.path / name) not in self.files_read]


def _refusal(faults: Sequence[str]) -> InputError:
    return InputError("\n".join([*faults, "Fetch the artifact again. To run it as it is, set model.verify=false."]))
