"""The base of all checkpoints on disk: files that are verified against a manifest, and tensors that map them."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import ceil_div
from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.digests import Digests, examine, size_fault
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.manifest import FileSpan, ListedFile, Manifest, TensorEntry
from doppler_engine.artifacts.packed import unpack
from doppler_engine.artifacts.rdrr.document import MANIFEST, Document
from doppler_engine.artifacts.tensor import (
    BLOCKS,
    FLOATS,
    RAW,
    STORAGE,
    BlockFormat,
    Format,
    Tensor,
    block_of,
    decode_blocks,
    stored_shape,
)
from doppler_engine.artifacts.views import join_mxfp4, join_orders, transposed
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
    """A checkpoint in files. `stored` is its manifest.json, if any. Without `digests`, nothing is verified."""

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
        """The stored tensors under Transformers' names and in its layout."""
        return unpack(join_orders(join_mxfp4(tensors)), self.json("config.json"), self.source)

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
        """A fault for each file that is missing from a manifest which claims to be complete."""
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

    def _original(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tensors:
            raise InputError(f"{self.source} lacks the tensor {name}")
        if (tensor := self.tensors[name]).shape != shape:
            raise InputError(
                f"{self.source}: {name} has the shape {list(tensor.shape)}, but its settings imply {list(shape)}"
            )
        if tensor.format in RAW:
            raise InputError(
                f"{self.source}: {name} is stored as {tensor.format.upper()}, which no quantization_config explains"
            )
        return tensor

    def is_zero_vector(self, name: str) -> bool:
        return len((tensor := self.tensors[name]).shape) == 1 and tensor.format in FLOATS and not tensor.whole().any()

    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors under their names in the files, not yet verified."""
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
            if (fault := size_fault(self.folder, file)) and self.stored and file in self.stored.manifest.weights:
                raise InputError(fault)
        if self._digests:
            findings = examine(self.folder, [file for file in files if file.digest], self._digests)
            if faults := [finding.fault for finding in findings if finding.fault] + self.unlisted(files):
                raise _refusal(faults)

    def _note_read(self, *names: str) -> None:
        self.files_read += [path for name in names if (path := self.folder.path / name) not in self.files_read]


def _refusal(faults: Sequence[str]) -> InputError:
    return InputError("\n".join([*faults, "Fetch the artifact again. To run it as it is, set model.verify=false."]))


@dataclass(frozen=True, eq=False)
class _FileTensor(Tensor):
    """Read through short-lived memory maps, in the format that the files have."""

    folder: Path
    spans: tuple[FileSpan, ...]

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        parts = []
        for file, offset, size in self.spans:
            if (first := max(start, 0)) < (last := min(stop, size)):
                # With a map for each read, the memory is released as soon as the caller drops the piece.
                parts.append(np.asarray(np.memmap(self.folder / file, np.uint8, "r", offset + first, last - first)))
            start, stop = start - size, stop - size
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        data = self._bytes(start * self.row_bytes, stop * self.row_bytes).view(STORAGE[self.format])
        return data.reshape(stop - start, *stored_shape(self.format, self.shape)[1:])


@dataclass(frozen=True, eq=False)
class _Decoded(_FileTensor):
    """A quantised tensor that no backend supports, decoded to f32. It is padded after every `run` values."""

    dtype: str
    block: BlockFormat
    run: int

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        each = math.prod(self.shape[1:])
        first, last = start * each // self.run, ceil_div(stop * each, self.run)
        run_bytes = ceil_div(self.run, self.block.values) * self.block.size
        runs = decode_blocks(self._bytes(first * run_bytes, last * run_bytes).reshape(-1, run_bytes), self.dtype)
        values = runs[:, : self.run].ravel()[start * each - first * self.run :]
        return values[: (stop - start) * each].reshape(stop - start, *self.shape[1:])


def open_tensor(name: str, entry: TensorEntry, folder: Path) -> Tensor:
    """The tensor of a manifest's entry. The caller must have checked that its spans lie within their files."""
    where = f"{folder / entry.spans[0].file}: {name}"
    format = cast(Format, entry.dtype.lower())
    is_plain = format in STORAGE and format not in BLOCKS
    block = block_of(format) if format in STORAGE else _foreign_block(entry.dtype, where)
    by_columns = entry.layout == "col" and not is_plain
    shape = entry.shape[::-1] if by_columns else entry.shape
    count = math.prod(shape)
    run = max(1, count if is_plain or entry.layout == "flat" else shape[-1])
    if entry.size != (size := count // run * ceil_div(run, block.values) * block.size):
        raise InputError(
            f"{where} has {entry.size:,} bytes, but {entry.dtype} in the shape {list(entry.shape)} takes {size:,}"
        )
    tensor: Tensor
    if is_plain or (format in BLOCKS and len(shape) > 1 and (run == shape[-1] or shape[-1] % block.values == 0)):
        tensor = _FileTensor(name, shape, format, folder, entry.spans)
    else:
        tensor = _Decoded(name, shape, "f32", folder, entry.spans, entry.dtype, block, run)
    return transposed(tensor) if by_columns else tensor


def _foreign_block(dtype: str, where: str) -> BlockFormat:
    import gguf  # slow to import, and most checkpoints do not need it

    try:
        block = BlockFormat(*gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]])
        decode_blocks(np.zeros((1, block.size), np.uint8), dtype)
    except (KeyError, NotImplementedError) as error:
        raise InputError(f"{where} is stored as {dtype}, which the gguf package cannot decode") from error
    return block
