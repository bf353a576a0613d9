"""Deciding each `auto` of a config that has a model. It reads the checkpoint's small files, and no weights."""

from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import Any

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.bundled import CONF
from doppler_engine.config.load import revalidated
from doppler_engine.config.root import Config
from doppler_engine.config.sections import AdapterConfig, DraftSpeculationConfig, SamplingConfig
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import ConfigError, Fault, refuse
from doppler_engine.loading.adapters import AdapterSet, Scaled
from doppler_engine.loading.devices import Decisions, resolve_device
from doppler_engine.loading.gating import resolve_gating
from doppler_engine.loading.model import DRAFT, STOP_TOKENS, ResolvedModel, open_model, revision_reason, standing_at
from doppler_engine.loading.model_cache import MAIN, ModelCache
from doppler_engine.loading.tokenizer import differing_tokens

_HEAD = "structured_json_head"


@lru_cache
def size_rules() -> dict[str, Any]:
    return read_yaml(CONF / "sizes.yaml")


def resolve(config: Config[Any], models: ModelCache, decisions: Decisions, role: str = MAIN) -> ResolvedModel:
    model = open_model(resolve_device(config, decisions, models.rank), models, role)
    checkpoint, config = model.checkpoint, model.config
    if model.config.model.revision != checkpoint.commit:
        config = decisions.apply(config, "model.revision", checkpoint.commit, revision_reason(checkpoint))
    config = _resolve_cache(model, resolve_requests(model, config, decisions), decisions)
    config = _resolve_windows(config, decisions)
    draft = None
    if (speculative := config.speculative) and speculative.name == "draft":
        draft = _draft(model, config, speculative, models)
        if speculative.draft.revision != (commit := draft.checkpoint.commit):
            config = decisions.apply(config, "speculative.draft.revision", commit, revision_reason(draft.checkpoint))
    adapters = [(open_adapter(use.source), use.scale) for use in config.adapters or ()]
    if adapters:
        config = replace(config, adapters=pinned_adapters("adapters", config.adapters or (), adapters, decisions))
    resolved: Any = revalidated(config)
    loader = model.interventions.configured(
        resolved.interventions, resolved.kv_cache.max_seq_len if config.kv_cache else 0
    )
    return replace(model, config=resolved, draft=draft, adapters=AdapterSet.of(adapters), interventions=loader)


def resolve_requests(model: ResolvedModel, config: Config[Any], decisions: Decisions) -> Config[Any]:
    """The settings that may differ from call to call."""
    if config.sampling:
        refuse_foreign_tokens(config.sampling, model.spec.vocabulary)
        if config.sampling.stop_token_ids == "auto":
            reason = f"the checkpoint's {STOP_TOKENS}"
            config = decisions.apply(config, "sampling.stop_token_ids", model.stop_tokens(), reason)
        for name, found in (("reasoning_format", model.reasoning_format), ("tool_format", model.tool_format)):
            if getattr(config.sampling, name) == "auto":
                config = decisions.apply(config, f"sampling.{name}", found(), "by the chat template")
        if config.sampling and not hasattr(config.task, "experts"):  # each of those has its own settings
            refuse_idle_limit(config.sampling, config.spec.constrains)
    if config.spec.constrains:
        config = _with_json_head(model, config, decisions)
    if getattr(config.task, "chat_date", None) == "auto":
        config = decisions.apply(config, "task.chat_date", date.today().isoformat(), "today")
    if variables := getattr(config.task, "chat_variables", None):
        model.template("set task.chat_variables={}").refuse_unread(variables)
    return config


def _with_json_head(model: ResolvedModel, config: Config[Any], decisions: Decisions) -> Config[Any]:
    """Structured output may leave some settings to the checkpoint's `structured_json_head`."""
    keys = (("sampling", "max_tokens"), ("sampling", "temperature"), ("task", "max_output_chars"))
    if not (left := [(section, name) for section, name in keys if getattr(getattr(config, section), name) == "auto"]):
        return config
    head, source = model.checkpoint.json("generation_config.json").get(_HEAD), model.checkpoint.source
    values = {f"{section}.{name}": head.get(name) if isinstance(head, dict) else None for section, name in left}
    if lacking := [key for key, value in values.items() if value in (None, "auto")]:
        problem = f"is auto, but {source} has no {_HEAD}.{{}} in its generation config; give a number"
        raise ConfigError(Fault(key, problem.replace("{}", key.partition(".")[2])) for key in lacking)
    try:
        config = revalidated(config, values)
    except ConfigError as error:
        raise ConfigError(error.faults, f"The {_HEAD} of {source} gave the `auto` values.") from error
    for section, name in left:
        decisions.note(f"{section}.{name}", getattr(getattr(config, section), name), f"the checkpoint's {_HEAD}")
    return config


def _resolve_cache(model: ResolvedModel, config: Config[Any], decisions: Decisions) -> Config[Any]:
    if not (cache := config.kv_cache):
        return config
    if cache.max_seq_len > model.spec.context:
        reason = f"the model's context is shorter than {cache.max_seq_len}{model.length_cure(cache.max_seq_len)}"
        config = decisions.apply(config, "kv_cache.max_seq_len", model.spec.context, reason)
    if cache.name != "contiguous" and cache.prefix_cache and config.probes:
        config = decisions.apply(config, "kv_cache.prefix_cache", False, "probes need every token to be computed")
    return resolve_gating(config, cache.tiering.gating, decisions) if cache.name == "tiered" else config


def _resolve_windows(config: Config[Any], decisions: Decisions) -> Config[Any]:
    """Of a task that scores long texts in windows."""
    usual = size_rules()["score"]
    if getattr(config.task, "window", None) == "auto" and config.kv_cache:
        window = min(usual["window"], config.kv_cache.max_seq_len)
        config = decisions.apply(config, "task.window", window, f"{usual['window']}, within kv_cache.max_seq_len")
    if getattr(config.task, "stride", None) == "auto":
        stride = usual["stride"] if usual["stride"] < config.task.window else config.task.window // 2
        config = decisions.apply(config, "task.stride", stride, f"{usual['stride']}, or half of a window no longer")
    return config


def _draft(
    target: ResolvedModel, config: Config[Any], settings: DraftSpeculationConfig, models: ModelCache
) -> ResolvedModel:
    section = replace(target.config.model, **vars(settings.draft))  # a tokenizer that the config gives stands for both
    with standing_at("speculative.draft", vars(settings.draft)):
        draft = open_model(replace(config, model=section), models, DRAFT)
    for token, own, theirs in differing_tokens(draft.tokenizer, target.tokenizer, draft.spec.vocabulary):
        # An id that only one of them has is padding, or a further special token.
        if own and theirs:
            problem = f"its tokenizer differs from the model's: token {token} is {own!r}, not {theirs!r}"
            raise refuse("speculative.draft.source", problem)
    if (context := draft.spec.context) < draft.config.kv_cache.max_seq_len:
        raise refuse("kv_cache.max_seq_len", f"must be at most {context}, the context of the draft model")
    if settings.tree_draft and (target.spec.is_recurrent or draft.spec.is_recurrent):
        raise refuse("speculative.tree_draft", "a model with recurrent layers can only check a chain; use false")
    return draft


def pinned_adapters(
    key: str, stated: tuple[AdapterConfig, ...], opened: list[Scaled], decisions: Decisions
) -> tuple[AdapterConfig, ...]:
    if (uses := tuple(AdapterConfig(adapter.source, scale) for adapter, scale in opened)) != stated:
        decisions.note(key, [use.source for use in uses], "the commits that they name in the cache or on the hub")
    return uses


def refuse_idle_limit(sampling: SamplingConfig, is_constrained: bool) -> None:
    if sampling.max_reasoning_tokens is None:
        return
    if is_constrained:
        raise refuse(
            "sampling.max_reasoning_tokens", "is for free text; a structured output has `reasoning.max_tokens`"
        )
    if sampling.reasoning_format is None:
        problem = "needs a sampling.reasoning_format, which is null, or `auto` with none in the chat template"
        raise refuse("sampling.max_reasoning_tokens", problem)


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
