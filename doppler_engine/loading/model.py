"""A checkpoint with its architecture, tokenizer and chat template, short of the weights."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.stored_checkpoint import OLDER_TOKENIZER_FILES, TOKENIZER_FILES
from doppler_engine.config.sections import ModelConfig
from doppler_engine.errors import ConfigError, Fault, InputError, refuse
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.tokenizer import end_of_sequence_ids, given_files, load_chat_template, load_tokenizer
from doppler_engine.models.decoder import build_decoder
from doppler_engine.models.family import read_architecture, text_settings
from doppler_engine.models.spec import ModelSpec
from doppler_engine.models.weights import Layout, Weights
from doppler_engine.text.chat import ChatTemplate
from doppler_engine.text.tokenizer import Tokenizer

_TOKENIZER_FILES = {*TOKENIZER_FILES, *OLDER_TOKENIZER_FILES}


@dataclass(frozen=True)
class Architecture:
    checkpoint: Checkpoint
    settings: dict[str, Any]  # of its config.json
    layout: Layout
    spec: ModelSpec

    def decoder(self, positions: int, scoring: bool) -> Graph:
        """This downloads the weights if need be, and checks their names and shapes."""
        return build_decoder(self.spec, Weights(self.checkpoint, self.layout, self.spec), positions, scoring)


@dataclass(frozen=True)
class OpenedModel(Architecture):
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None

    def end_tokens(self) -> tuple[int, ...]:
        named = end_of_sequence_ids(self.checkpoint, self.settings, self.tokenizer)
        return tuple(token for token in named if 0 <= token < self.spec.vocabulary)

    def refuse_foreign(self, token_ids: list[int]) -> None:
        if max(token_ids) >= self.spec.vocabulary:
            raise InputError(f"token {max(token_ids)} is outside the model's vocabulary of {self.spec.vocabulary}")

    def template(self, cure: str) -> ChatTemplate:
        """`cure` says how to do without one."""
        if self.chat_template is None:
            name = self.checkpoint.template_name
            lack = f"only names its chat template ({name}) and does not hold it" if name else "has no chat template"
            raise InputError(f"{self.checkpoint.source} {lack}; {cure}, or give a file in model.chat_template")
        return self.chat_template

    def model_files(self, model: ModelConfig) -> dict[Path, str]:
        """Those read so far, each with its role."""
        roles = {
            path: "tokenizer" if path.name in _TOKENIZER_FILES else "model"
            for path in sorted(self.checkpoint.files_read)
        }
        return roles | dict.fromkeys(given_files(model).values(), "tokenizer")


def architecture_of(model: ModelConfig, checkpoint: Checkpoint) -> Architecture:
    settings = text_settings(checkpoint.json("config.json"))
    spec, layout = read_architecture(settings, model.ignore_settings)
    return Architecture(checkpoint, settings, layout, spec)


def open_model(model: ModelConfig, checkpoint: Checkpoint) -> OpenedModel:
    architecture, tokenizer = architecture_of(model, checkpoint), load_tokenizer(model, checkpoint)
    return OpenedModel(**vars(architecture), tokenizer=tokenizer, chat_template=load_chat_template(model, checkpoint))


@contextmanager
def standing_at(section: str, fields: Collection[str]) -> Iterator[None]:
    """Refusals speak of `model`. Those of a further model get the keys of the section that has these of its fields."""
    own_keys = re.compile(rf"(?<!\S)model\.(?=({'|'.join(fields)})\b)")

    def reworded(text: str) -> str:
        return own_keys.sub(f"{section}.", text)

    try:
        yield
    except ConfigError as error:
        raise ConfigError((Fault(*map(reworded, fault)) for fault in error.faults), error.advice) from error
    except InputError as error:
        raise refuse(f"{section}.source", reworded(str(error))) from error


def revision_reason(checkpoint: Checkpoint) -> str:
    return "the commit that it names in the cache or on the hub" if checkpoint.commit else "not a hub model"
