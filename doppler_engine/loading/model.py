"""A model that is ready to load: its architecture, tokenizer and chat template, short of the weights."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.outline import Outline
from doppler_engine.artifacts.stored_checkpoint import OLDER_TOKENIZER_FILES, TOKENIZER_FILES
from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.config.sections import SamplingConfig
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import ConfigError, Fault, InputError, refuse
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.interventions import InterventionLoader
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.loading.tokenizer import (
    end_of_sequence_ids,
    given_files,
    load_chat_template,
    load_tokenizer,
    special_tokens,
)
from doppler_engine.models.decoder import build_decoder
from doppler_engine.models.family import read_architecture, text_settings
from doppler_engine.models.spec import ModelSpec
from doppler_engine.models.weights import Layout, Weights
from doppler_engine.text.chat import ChatTemplate
from doppler_engine.text.conversation import ChatEncoder
from doppler_engine.text.reasoning import format_in
from doppler_engine.text.tokenizer import Tokenizer
from doppler_engine.text.tool_calls import tool_format_in

DRAFT = "draft"
STOP_TOKENS = "end-of-sequence and end-of-turn tokens"
_ANY_DATE = "2000-01-01"
_TOKENIZER_FILES = {*TOKENIZER_FILES, *OLDER_TOKENIZER_FILES}


@dataclass(frozen=True)
class ResolvedModel:
    role: str  # in the ModelCache
    config: InferenceConfig[Any]  # whose `model` section it is
    checkpoint: Checkpoint
    settings: dict[str, Any]  # of its config.json
    layout: Layout
    spec: ModelSpec
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    draft: "ResolvedModel | None"
    adapters: AdapterSet
    interventions: InterventionLoader

    @property
    def sampling(self) -> SamplingConfig:
        if not self.config.sampling:
            raise refuse("task", f"{self.config.task.name} has no `sampling` section; to generate, use task=generate")
        return self.config.sampling

    def graph(self, positions: int) -> Graph:
        """This downloads the weights if need be, and checks their names and shapes."""
        return build_decoder(self.spec, Weights(self.checkpoint, self.layout, self.spec), positions)

    def outline(self) -> Graph:
        """A graph with the same stages and no weights, so that a bad probe or intervention costs no download."""
        return build_decoder(self.spec, Weights(Outline(self.checkpoint, "f32"), self.layout, self.spec), 1)

    def end_tokens(self) -> tuple[int, ...]:
        named = end_of_sequence_ids(self.checkpoint, self.settings, self.tokenizer)
        return tuple(token for token in named if 0 <= token < self.spec.vocabulary)

    def stop_tokens(self) -> tuple[int, ...]:
        """What `auto` stands for. Many checkpoints do not name the token with which their template ends a turn."""
        ends = self.end_tokens()
        if self.chat_template:
            token = ChatEncoder(self.chat_template, self.tokenizer, _ANY_DATE, {}).end_of_turn(ends)
            if token is not None and token < self.spec.vocabulary:
                return tuple(sorted({*ends, token}))
        return ends

    def reasoning_format(self) -> str | None:
        """What `auto` stands for."""
        return format_in(self.chat_template.source) if self.chat_template else None

    def tool_format(self) -> str | None:
        """What `auto` stands for."""
        return tool_format_in(self.chat_template.source) if self.chat_template else None

    def refuse_foreign(self, token_ids: Iterable[int]) -> None:
        if (highest := max(token_ids, default=0)) >= self.spec.vocabulary:
            raise InputError(f"token {highest} is outside the model's vocabulary of {self.spec.vocabulary}")

    def length_cure(self, tokens: int) -> str:
        """What a refusal of that many tokens ends with, if it is LongRoPE's short factors that they outrun."""
        if self.spec.long_context and tokens > self.spec.context:
            return f"; past {self.spec.context} tokens this model needs model.rope_factors=long"
        return ""

    def boundary_tokens(self) -> list[int]:
        """What stands for an empty context: the start token that the tokenizer names, or else its end token."""
        named = special_tokens(self.checkpoint)
        ids = (self.tokenizer.token_id(named[name]) for name in ("bos_token", "eos_token") if name in named)
        return [token for token in (*ids, *self.end_tokens()) if token is not None and token >= 0][:1]

    def template(self, cure: str) -> ChatTemplate:
        """The chat template. If there is none, the refusal has `cure`, which says how to do without one."""
        if self.chat_template is None:
            name = self.checkpoint.template_name
            lack = f"only names its chat template ({name}) and does not hold it" if name else "has no chat template"
            held = "".join(f"; the adapter {name} has one in {own.file}" for name, own in self.adapters.templates())
            raise InputError(f"{self.checkpoint.source} {lack}; {cure}, or give a file in model.chat_template{held}")
        return self.chat_template

    def chat_encoder(self, date: str | None, variables: Mapping[str, object], cure: str) -> ChatEncoder:
        template = self.template(cure)
        for name, own in () if self.config.model.chat_template else self.adapters.templates():
            if own.source.strip() != template.source.strip():
                template.warn_once(
                    str(own.file),
                    f"the adapter {name} has another chat template than the model, in {own.file}, which is not used; "
                    "choose one with model.chat_template",
                )
        return ChatEncoder(template, self.tokenizer, date, to_tree(variables))

    def own_files(self) -> dict[Path, str]:
        """Those of the checkpoint and tokenizer that were read so far, each with its role in a receipt."""
        read = sorted(self.checkpoint.files_read)
        roles = {path: "tokenizer" if path.name in _TOKENIZER_FILES else "model" for path in read}
        return roles | dict.fromkeys(given_files(self.config.model).values(), "tokenizer")

    def files(self) -> dict[Path, str]:
        roles = dict.fromkeys(sorted(self.draft.checkpoint.files_read) if self.draft else (), DRAFT) | self.own_files()
        roles |= dict.fromkeys(self.interventions.needs.files, "input")
        return roles | {path: "adapter" for adapter, _ in self.adapters.named.values() for path in adapter.files}


def open_model(config: Config[Any], models: ModelCache, role: str) -> ResolvedModel:
    """The config's `model` alone, with nothing decided yet."""
    assert config.model
    checkpoint = models.checkpoint(role, config.model, config.seed)
    settings = text_settings(checkpoint.json("config.json"))
    spec, layout = read_architecture(settings, config.model.ignore_settings, config.model.rope_factors)
    tokenizer = load_tokenizer(config.model, checkpoint)
    template = None if role == DRAFT else load_chat_template(config.model, checkpoint)  # a draft never sees text
    own = cast(InferenceConfig[Any], config)
    loader = InterventionLoader(lambda: model.outline())
    model: ResolvedModel = ResolvedModel(
        role, own, checkpoint, settings, layout, spec, tokenizer, template, None, AdapterSet({}), loader
    )
    return model


@contextmanager
def standing_at(section: str, fields: Collection[str]) -> Iterator[None]:
    """Rewords a draft's or an expert's refusals: `model.KEY` becomes `SECTION.KEY` for each of `fields`."""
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
