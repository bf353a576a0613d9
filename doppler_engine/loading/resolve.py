"""A draft model's checkpoint, checked against the target's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.backends.capacity import Capacity
from doppler_engine.config.load import revalidate, stored_config
from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.sections import (
    AdapterConfig,
    CompletionConfig,
    DraftSpeculationConfig,
    ModelConfig,
    SamplingConfig,
)
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import ConfigError, Fault, refuse
from doppler_engine.graph.graph import Graph
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.devices import Decisions, resolve_device
from doppler_engine.loading.gating import compression_of, decide_gating, gate_verdict
from doppler_engine.loading.model import (
    Architecture,
    OpenedModel,
    architecture_of,
    open_model,
    revision_reason,
    standing_at,
)
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.tokenizer import differing_tokens, load_tokenizer
from doppler_engine.models.spec import ModelSpec
from doppler_engine.text.tokenizer import Tokenizer


class DraftSetup(Architecture):
    """It never sees text, so its chat template and stop tokens are not read."""

    def graph(self, capacity: Capacity) -> Graph:
        return self.decoder(capacity.positions, scoring=False)


def draft_model(config: InferenceConfig, settings: DraftSpeculationConfig) -> ModelConfig:
    """As a `model` section. A tokenizer that the config gives stands for both models."""
    return replace(config.model, **vars(settings.draft))


def prepare_draft(
    config: InferenceConfig, settings: DraftSpeculationConfig, tokenizer: Tokenizer, residence: Residence
) -> DraftSetup:
    model = draft_model(config, settings)
    with standing_at("speculative.draft", vars(settings.draft)):
        draft = DraftSetup(**vars(architecture_of(model, residence.checkpoint(model, config.seed))))
        own_tokenizer = load_tokenizer(model, draft.checkpoint)
    for token, own, theirs in differing_tokens(own_tokenizer, tokenizer, draft.spec.vocabulary):
        # An id that only one of them has is padding, or a further special token.
        if own and theirs:
            problem = f"its tokenizer differs from the model's: token {token} is {own!r}, not {theirs!r}"
            raise refuse("speculative.draft.source", problem)
    if (context := draft.spec.context) < config.kv_cache.max_seq_len:
        raise refuse("kv_cache.max_seq_len", f"must be at most {context}, the context of the draft model")
    return draft


_HEAD = "structured_json_head"
_KEYS = (("sampling", "max_tokens"), ("sampling", "temperature"), ("task", "max_output_chars"))


def left_to_json_head(config: InferenceConfig, checkpoint: Checkpoint) -> Iterator[tuple[str, str, int | float, str]]:
    """The section, name, value and reason of each such setting that is `auto`."""
    tree = to_tree(config)
    left = [(section, name) for section, name in _KEYS if tree.get(section, {}).get(name) == "auto"]
    if not left:
        return
    head = checkpoint.json("generation_config.json").get(_HEAD)
    faults = []
    for section, name in left:
        tree[section][name] = value = head.get(name) if isinstance(head, dict) else None
        if value in (None, "auto"):
            problem = f"is auto, but {checkpoint.source} has no {_HEAD}.{name} in its generation config; give a number"
            faults.append(Fault(f"{section}.{name}", problem))
    if faults:
        raise ConfigError(faults)
    try:
        filled = stored_config(tree)
    except ConfigError as error:
        raise ConfigError(error.faults, f"The {_HEAD} of {checkpoint.source} gave the `auto` values.") from error
    for section, name in left:
        yield section, name, getattr(getattr(filled, section), name), f"the checkpoint's {_HEAD}"


@dataclass(frozen=True)
class Setup(OpenedModel):
    config: InferenceConfig
    decisions: Decisions
    draft: DraftSetup | None
    adapters: AdapterSet

    @property
    def sampling(self) -> SamplingConfig:
        assert self.config.sampling is not None, "only a task that draws tokens asks for this"
        return self.config.sampling

    @property
    def _specs(self) -> list[ModelSpec]:
        return [self.spec, *([self.draft.spec] if self.draft else [])]

    @property
    def has_state(self) -> bool:
        return any(spec.is_recurrent for spec in self._specs)

    @property
    def has_prefix_cache(self) -> bool:
        return self.config.kv_cache.name != "contiguous" and self.config.kv_cache.prefix_cache

    @cached_property
    def capacity(self) -> Capacity:
        cache, scheduler, speculative = self.config.kv_cache, self.config.scheduler, self.config.speculative
        # A contiguous cache is one page for each sequence.
        page_size, pages = (
            (cache.max_seq_len, scheduler.max_batch)
            if cache.name == "contiguous"
            else (cache.page_size, cache.num_pages)
        )
        return Capacity(
            sequences=scheduler.max_batch,
            prompt_tokens=scheduler.prefill_chunk,
            draft_tokens=speculative.num_draft_tokens if speculative and speculative.name != "none" else 0,
            draft_siblings=speculative.max_rejection_retries if speculative and speculative.name == "draft" else 0,
            positions=cache.max_seq_len,
            page_size=page_size,
            pages=pages,
            snapshots=scheduler.max_batch + 1 if self.has_state and self.has_prefix_cache else 0,
            windows=tuple(dict.fromkeys(window for spec in self._specs for window in spec.windows)),
            cache_dtype=cache.dtype,
            compression=compression_of(self.config),
            top_logprobs=self.config.sampling.top_logprobs if self.config.sampling else 1,
            scoring=self.config.sampling is None,
            traced=self.config.diagnostics.trace is not None,
        )

    def files(self) -> dict[Path, str]:
        roles = dict.fromkeys(sorted(self.draft.checkpoint.files_read) if self.draft else (), "draft")
        roles |= self.model_files(self.config.model)
        return roles | {path: "adapter" for adapter, _ in self.adapters.named.values() for path in adapter.files}

    def graph(self) -> Graph:
        return self.decoder(self.capacity.positions, self.capacity.scoring)


def prepare(config: InferenceConfig, residence: Residence) -> Setup:
    revalidate(config)
    decisions = Decisions()
    config = resolve_device(config, decisions, residence.worker)
    opened = open_model(config.model, residence.checkpoint(config.model, config.seed))
    checkpoint, spec = opened.checkpoint, opened.spec
    if config.sampling:
        refuse_foreign_tokens(config.sampling, spec.vocabulary)

    def decide(section: str, name: str, value: Any, reason: str) -> None:
        nonlocal config
        config = _with_value(config, f"{section}.{name}", decisions.note(f"{section}.{name}", value, reason))

    if config.model.revision != checkpoint.commit:
        decide("model", "revision", checkpoint.commit, revision_reason(checkpoint))
    if config.sampling and config.sampling.stop_token_ids == "auto":
        decide("sampling", "stop_token_ids", opened.end_tokens(), "the checkpoint's end-of-sequence tokens")
    for setting in left_to_json_head(config, checkpoint):
        decide(*setting)
    if config.kv_cache.max_seq_len > spec.context:
        decide(
            "kv_cache",
            "max_seq_len",
            spec.context,
            f"the model's context is shorter than {config.kv_cache.max_seq_len}",
        )
    if config.kv_cache.name != "contiguous" and config.kv_cache.prefix_cache and config.diagnostics.probes:
        decide("kv_cache", "prefix_cache", False, "probes need every token to be computed")
    if config.kv_cache.name == "tiered":
        for name, value, reason in decide_gating(config, gating := config.kv_cache.tiering.gating):
            decide("kv_cache.tiering.gating", name, value, reason)
        if gating.mode == "auto":
            decisions.note("kv_cache.tiering.compression", *gate_verdict(config))
    draft = None
    if (speculative := config.speculative) and speculative.name == "draft":
        draft = prepare_draft(config, speculative, opened.tokenizer, residence.for_draft())
        if speculative.tree_draft and (spec.is_recurrent or draft.spec.is_recurrent):
            raise refuse("speculative.tree_draft", "a model with recurrent layers can only check a chain; use false")
        if speculative.draft.revision != draft.checkpoint.commit:
            decide("speculative.draft", "revision", draft.checkpoint.commit, revision_reason(draft.checkpoint))
    else:
        residence.close_draft()
    if isinstance(config.task, CompletionConfig) and config.task.chat_date == "auto":
        decide("task", "chat_date", date.today().isoformat(), "today")
    adapters = [(open_adapter(use.source), use.scale) for use in config.adapters]
    if (uses := tuple(AdapterConfig(adapter.source, scale) for adapter, scale in adapters)) != config.adapters:
        decisions.note(
            "adapters", [use.source for use in uses], "the commits that they name in the cache or on the hub"
        )
        config = replace(config, adapters=uses)
    revalidate(config)
    return Setup(**vars(opened), config=config, decisions=decisions, draft=draft, adapters=AdapterSet.of(adapters))


def _with_value(view: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(view, **{name: _with_value(getattr(view, name), rest, value) if rest else value})


def refuse_foreign_tokens(sampling: SamplingConfig, vocabulary: int) -> None:
    named = {
        "logit_bias": sampling.logit_bias,
        "stop_token_ids": () if sampling.stop_token_ids == "auto" else sampling.stop_token_ids,
    }
    faults = [
        Fault(f"sampling.{key}", f"token {token} is outside the model's vocabulary of {vocabulary}")
        for key, tokens in named.items()
        for token in tokens
        if token >= vocabulary
    ]
    if sampling.top_logprobs > vocabulary:
        faults.append(Fault("sampling.top_logprobs", f"the model has only {vocabulary} tokens"))
    if faults:
        raise ConfigError(faults)
