"""An RDRR artifact as a checkpoint. Ours keep the source's config.json; for others it is derived from the manifest."""

import re
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.folder import Folder, HubFolder
from doppler_engine.artifacts.manifest import ListedFile, Manifest
from doppler_engine.artifacts.rdrr.document import MANIFEST, Document, tokenizer_files
from doppler_engine.artifacts.rdrr.inference import transformers_settings
from doppler_engine.artifacts.stored_checkpoint import StoredCheckpoint
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.artifacts.views import join_mxfp4, runs, transposed
from doppler_engine.errors import ConfigError, InputError, refuse

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = {"max_tokens": "maxTokens", "temperature": "temperature", "max_output_chars": "maxOutputChars"}
_TEXT_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?)?(?=layers\.|embed_tokens\.|norm\.)")


class RdrrCheckpoint(StoredCheckpoint):
    stored: Document

    def __init__(self, folder: Folder, stored: Document, digests: Digests | None) -> None:
        super().__init__(folder, stored, digests)
        self.template_name = ((stored.content.get("inference") or {}).get("chatTemplate") or {}).get("type")

    def _describe(self) -> Manifest:
        self.folder.fetch([file.name for file in self.stored.manifest.weights])
        return self.stored.manifest

    def auxiliary_files(self) -> tuple[ListedFile, ...]:
        return super().auxiliary_files() if self.stored.is_sealed else self.stored.manifest.auxiliary

    def forget_reads(self) -> None:
        # Unlike a direct source's manifest, this one affects the results.
        super().forget_reads()
        self._note_read(MANIFEST)

    def file(self, name: str) -> Path | None:
        own = tokenizer_files(self.stored.content)
        found = super().file(own.get(name, name))
        return self._hub_tokenizer() if name == "tokenizer.json" and not (found or own) else found

    def _hub_tokenizer(self) -> Path | None:
        """A manifest may only name the model on the hub whose tokenizer it uses."""
        stated = self.stored.content.get("tokenizer") or {}
        if not (repository := stated.get("hfModel") or stated.get("modelId")):
            return None
        try:
            path = HubFolder(repository, repository, "", "main", ["tokenizer.json"]).file("tokenizer.json")
        except InputError as error:
            problem = error.faults[0].problem if isinstance(error, ConfigError) else error
            where = f"{self.source} takes its tokenizer from the hub"
            raise refuse("model.tokenizer", f"{where}, but {problem}; or give the path of one") from error
        if path not in self.files_read:
            self.files_read.append(path)
        return path

    def json(self, name: str) -> dict[str, Any]:
        found = super().json(name) if self.file(name) else self._from_manifest(name)
        head = (self.stored.content.get("inference") or {}).get("structuredJsonHead")
        if name == "generation_config.json" and isinstance(head, dict):
            found["structured_json_head"] = {ours: head.get(key) for ours, key in _HEAD.items()}
        return found

    def _from_manifest(self, name: str) -> dict[str, Any]:
        content = self.stored.content
        if name == "config.json":
            shapes = {_usual_name(tensor): entry.shape for tensor, entry in self.stored.manifest.tensors.items()}
            return transformers_settings(content, shapes, self.folder.path / MANIFEST)
        tokenizer = content.get("tokenizer") or {}
        if name == "generation_config.json" and "eosTokens" in tokenizer:
            return {"eos_token_id": tokenizer["eosTokens"]}
        flags = {"add_bos_token": "addBosToken", "add_eos_token": "addEosToken"}
        if name == "tokenizer_config.json":
            return {ours: tokenizer[key] for ours, key in flags.items() if tokenizer.get(key) is not None}
        return {}

    def _arranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.file("config.json"):
            return super()._arranged(tensors)
        arranged = {}
        hidden = self.json("config.json")["hidden_size"]
        for stored_name, tensor in tensors.items():
            name, is_matrix = _usual_name(stored_name), len(tensor.shape) == 2
            if name.endswith(".mlp.gate_up_proj.weight") and is_matrix and tensor.shape[0] > 1:
                half = tensor.shape[0] // 2
                for first, part in ((0, "gate"), (half, "up")):
                    arranged[name.replace("gate_up", part)] = runs(tensor, first, half, tensor.shape[0])
            else:
                # The shape decides, since the converter sets embeddingTranspose by a guess that is often wrong.
                is_transposed = name == _EMBEDDING and is_matrix and tensor.shape[0] == hidden != tensor.shape[1]
                arranged[name] = transposed(tensor) if is_transposed else tensor
        return join_mxfp4(arranged)


def _usual_name(name: str) -> str:
    return _TEXT_PREFIX.sub("model.", name).replace("language_model.lm_head.", "lm_head.")
