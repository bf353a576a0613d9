"""A GGUF file, or the parts of a split one."""

import re
from functools import cached_property
from typing import Any

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.gguf.header import Header, Metadata, read_header
from doppler_engine.artifacts.gguf.settings import GgufArchitecture, find_architecture, transformers_settings
from doppler_engine.artifacts.gguf.tensors import transformers_tensors
from doppler_engine.artifacts.gguf.vocabulary import GgufVocabulary
from doppler_engine.artifacts.manifest import ListedFile, Manifest, TensorEntry, add_tensors
from doppler_engine.artifacts.rdrr.document import Document
from doppler_engine.artifacts.stored_checkpoint import StoredCheckpoint
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf")


class GgufCheckpoint(StoredCheckpoint):
    """Its settings are in the same file as its weights, so these are fetched as soon as anything is asked for."""

    def __init__(self, folder: Folder, stored: Document | None, digests: Digests | None, name: str) -> None:
        super().__init__(folder, stored, digests)
        self._names = [name]
        if part := _PART.fullmatch(name):
            self._names = [f"{part[1]}-{number:05}-of-{part[2]}.gguf" for number in range(1, int(part[2]) + 1)]

    def auxiliary_files(self) -> tuple[ListedFile, ...]:
        return self.stored.manifest.auxiliary if self.stored else ()

    def text(self, name: str) -> str | None:
        if name == "chat_template.jinja":
            return self._metadata.optional("tokenizer.chat_template", str)
        return self._tokenizer if name == "tokenizer.json" else None

    def json(self, name: str) -> dict[str, Any]:
        if name == "generation_config.json":
            return {"eos_token_id": GgufVocabulary(self._metadata).stop_ids(self._architecture.stop_tokens)}
        if name == "tokenizer_config.json":
            return GgufVocabulary(self._metadata).special_tokens()
        return self._settings if name == "config.json" else {}

    def _describe(self) -> Manifest:
        tensors: dict[str, TensorEntry] = {}
        for number, (name, header) in enumerate(zip(self._names, self._headers, strict=True)):
            path, count = self.folder.path / name, header.metadata.get("split.count") or 1
            if (header.metadata.get("split.no", 0), count) != (number, len(self._names)):
                raise InputError(
                    f"{path} has the header of another part, of {count} in all; "
                    "the parts of a split file must keep their names, NAME-00001-of-0000N.gguf"
                )
            add_tensors(tensors, header.tensors, path)
        if self._metadata.raw("split.tensors.count") not in (None, len(tensors)):
            raise self._metadata.fault("split.tensors.count", f"the {len(tensors)} that its parts hold")
        return Manifest("gguf", tuple(map(self.listing, self._names)), self.auxiliary_files(), tensors)

    def _arranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        own = self._metadata.below(self._architecture.name)
        layers = self._settings.get("num_hidden_layers", own.count("block_count"))
        return transformers_tensors(self._architecture, own, layers, tensors)

    @cached_property
    def _headers(self) -> list[Header]:
        self.folder.fetch(self._names)
        return [read_header(self.folder.file(name), name) for name in self._names]

    @cached_property
    def _metadata(self) -> Metadata:
        return Metadata(self._headers[0].metadata, self.folder.path / self._names[0], "")

    @cached_property
    def _architecture(self) -> GgufArchitecture:
        return find_architecture(self._metadata)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return transformers_settings(self._architecture, self._metadata, self.stored_tensors())

    @cached_property
    def _tokenizer(self) -> str | None:
        return GgufVocabulary(self._metadata).definition()
