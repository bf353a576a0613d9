"""A GGUF file, or the parts of a split one, presented as Transformers' config, tokenizer and weight files."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.gguf.header import Header, Metadata, read_header, stated_architecture
from doppler_engine.artifacts.gguf.settings import (
    GgufArchitecture,
    architectures_named,
    find_architecture,
    transformers_settings,
)
from doppler_engine.artifacts.gguf.tensors import transformers_tensors
from doppler_engine.artifacts.manifest import ListedFile, Manifest, TensorEntry, add_tensors
from doppler_engine.artifacts.rdrr.document import Document
from doppler_engine.artifacts.stored_checkpoint import StoredCheckpoint
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError
from doppler_engine.text import definitions
from doppler_engine.text.definitions import Piece, PieceKind

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})\.gguf")
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Where a SentencePiece vocabulary has these, unless the file says otherwise.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_PEEKED_BYTES = 4096
_CURE = "give its tokenizer.json in model.tokenizer"


class GgufCheckpoint(StoredCheckpoint):
    """GGUF keeps its settings in the weights file, so asking for anything downloads the weights."""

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
            # Without a class, Transformers would take the family's, which splits words in its own way.
            return GgufVocabulary(self._metadata).special_tokens() | {"tokenizer_class": "PreTrainedTokenizerFast"}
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
        if name := stated_architecture(self.folder.peek(self._names[0], _PEEKED_BYTES)):
            architectures_named(name, self.source)  # an unknown one is refused before the download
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
        settings = transformers_settings(self._architecture, self._metadata, self.stored_tensors())
        # For an id that is left out, Transformers takes that of the family's first model, even past the vocabulary.
        return settings | GgufVocabulary(self._metadata).special_ids()

    @cached_property
    def _tokenizer(self) -> str | None:
        return GgufVocabulary(self._metadata).definition()


class GgufVocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._whole_definition = metadata.optional("tokenizer.huggingface.json", str)
        self._own = metadata.below("tokenizer.ggml")
        self._tokens = self._own.items("tokens", str, None) if self._own.raw("tokens") else []

    def definition(self) -> str | None:
        """The text of a tokenizer.json."""
        own, model = self._own, self._own.optional("model", str)
        if self._whole_definition or not self._tokens:
            return self._whole_definition
        if model not in ("gpt2", "llama", "gemma4"):
            raise InputError(f"{own.origin}: tokenizer.ggml.model {model!r} is not supported; {_CURE}")
        for step in ("lowercase", "strip_accents", *(("nfc",) if model != "gpt2" else ())):
            if own.optional(f"normalizer.{step}", bool):
                raise InputError(f"{own.origin}: tokenizer.ggml.normalizer.{step} is not supported; {_CURE}")
        if model != "gpt2":
            prefix = own.optional("add_space_prefix", bool) is not False
            stated = own.items("merges", str, None) if model == "gemma4" else None
            return definitions.sentencepiece(self._pieces(), prefix, *self._marks(adds_start=True), stated)
        if (name := own.optional("pre", str)) not in (known := definitions.splitters()):
            raise InputError(f"{own.origin}: tokenizer.ggml.pre {name!r} is not one of {', '.join(known)}; {_CURE}")
        splitter, merges = known[name], own.items("merges", str, None)
        if own.optional("normalizer.nfc", bool):
            splitter = replace(splitter, composes=True)
        return definitions.byte_level(self._pieces(), merges, splitter, *self._marks(splitter.adds_start))

    def special_tokens(self) -> dict[str, Any]:
        ids = {ours: self._token_id(key) for ours, key in _SPECIAL.items()}
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def special_ids(self) -> dict[str, int | None]:
        return {f"{ours}_id": self._token_id(key) for ours, key in _SPECIAL.items() if key != "unknown"}

    def stop_ids(self, stop_tokens: Collection[str]) -> list[int]:
        """The stop tokens. GGUF keeps only one of generation_config.json's, so conf/gguf names the others."""
        stated = {self._token_id(key) for key in ("eos", "eot", "eom")}
        named = {self._tokens.index(token) for token in stop_tokens if token in self._tokens}
        return sorted(token for token in stated | named if token is not None)

    def _pieces(self) -> list[Piece]:
        own, count = self._own, len(self._tokens)
        # GGUF allows that, but a chat template's special tokens would then be cut into pieces.
        if own.raw("token_type") is None:
            raise InputError(f"{own.origin}: without tokenizer.ggml.token_type, no token is known as special; {_CURE}")
        kinds = own.items("token_type", int, count)
        if not set(kinds) <= set(PieceKind):
            raise own.fault("token_type", f"a list of numbers from 1 to {len(PieceKind)}")
        scores = [0.0] * count if own.raw("scores") is None else own.items("scores", float, count)
        return list(map(Piece, self._tokens, map(PieceKind, kinds), scores))

    def _marks(self, adds_start: bool) -> tuple[int | None, int | None]:
        """The BOS and EOS tokens that are added to a raw text, if any."""
        stated = self._own.optional("add_bos_token", bool)
        start = self._token_id("bos") if (adds_start if stated is None else stated) else None
        return start, self._token_id("eos") if self._own.optional("add_eos_token", bool) else None

    def _token_id(self, name: str) -> int | None:
        token = self._own.optional(key := f"{name}_token_id", int)
        if token is None and self._own.optional("model", str) == "llama":
            token = _SENTENCEPIECE_IDS.get(name)
        # Converters write -1, or its unsigned twin, for a token that the model does not have.
        if token is None or token in (-1, 2**32 - 1) or not self._tokens:
            return None
        if not 0 <= token < len(self._tokens):
            raise self._own.fault(key, f"one of the {len(self._tokens):,} tokens")
        return token
