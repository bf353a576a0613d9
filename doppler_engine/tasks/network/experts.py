"""A task's experts and ensembles, each with its checkpoint, adapters and settings, short of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.sections import (
    AdapterConfig,
    GenerateConfig,
    ModelConfig,
    NoSpeculationConfig,
    SamplingConfig,
)
from doppler_engine.config.tree import FrozenMap, from_tree, to_tree
from doppler_engine.errors import ConfigError, Fault, InputError, refuse
from doppler_engine.loading.adapters import AdapterSet, Scaled
from doppler_engine.loading.model import open_model, revision_reason, standing_at
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup, prepare, refuse_foreign_tokens
from doppler_engine.loading.tokenizer import differing_tokens
from doppler_engine.tasks.network.config import Embedding, EnsembleConfig, EvolveConfig, ExpertConfig, NetworkConfig


@dataclass(frozen=True)
class Expert:
    """An expert. Its setup is that of a plain generation with its model, adapters and sampling settings."""

    expert: ExpertConfig
    setup: Setup
    model: int  # among the roster's


@dataclass(frozen=True)
class Responder:
    """What a node can name: one expert, or an ensemble."""

    members: tuple[Expert, ...]
    ensemble: EnsembleConfig | None
    embedding: Embedding

    @property
    def vocabulary(self) -> int:
        """Heads may be padded to different widths, and only what all of them have is merged."""
        return min(member.setup.spec.vocabulary for member in self.members)


class ExpertSet:
    """Making one decides every `auto`. The first of `models` is the base model."""

    def __init__(self, config: InferenceConfig, task: NetworkConfig | EvolveConfig, residence: Residence) -> None:
        base = prepare(replace(config, task=task.as_generate(), speculative=NoSpeculationConfig("none")), residence)
        self.decisions = base.decisions
        self._requested = config
        self._open_adapter = cache(open_adapter)
        # Each different model, with the key of the first expert that names it.
        others: dict[ModelConfig, str] = {}
        for index, expert in enumerate(task.experts):
            if expert.model and expert.model not in (config.model, base.config.model):
                others.setdefault(expert.model, f"task.experts.{index}")
        self.residences = [residence, *residence.guests(len(others))]
        self.models = [base]
        self._numbers = dict.fromkeys((None, config.model, base.config.model), 0)
        for model, key in others.items():
            self._numbers[model] = len(self.models)
            with standing_at(f"{key}.model", vars(model)):
                self.models.append(self._other(model, self.residences[len(self.models)]))
        self._share_context()
        members = {each.id: self._member(f"task.experts.{index}", each) for index, each in enumerate(task.experts)}
        self.voices = {name: Responder((member,), None, member.expert.embedding) for name, member in members.items()}
        for index, ensemble in enumerate(task.ensembles):
            self.voices[ensemble.id] = voice = Responder(
                tuple(map(members.__getitem__, ensemble.members)), ensemble, ensemble.embedding
            )
            _refuse_mismatch(f"task.ensembles.{index}", voice)
        assert isinstance(base.config.task, GenerateConfig)
        experts = tuple(member.expert for member in members.values())
        self.task = replace(task, chat_date=base.config.task.chat_date, experts=experts)
        self.config = replace(self.models[0].config, task=self.task, speculative=None)
        self._refuse_foreign_vectors()

    def files(self) -> dict[Path, str]:
        setups = [*self.models, *(member.setup for voice in self.voices.values() for member in voice.members)]
        return {path: role for setup in setups for path, role in setup.files().items()}

    def _other(self, model: ModelConfig, residence: Residence) -> Setup:
        base = self.models[0].config
        opened = open_model(model, residence.checkpoint(model, base.seed))
        config = replace(base, model=replace(model, revision=opened.checkpoint.commit), adapters=())
        return Setup(**vars(opened), config=config, decisions=self.decisions, draft=None, adapters=AdapterSet({}))

    def _share_context(self) -> None:
        cache, shortest = self.models[0].config.kv_cache, min(self.models, key=lambda model: model.spec.context)
        if (context := shortest.spec.context) < cache.max_seq_len:
            self.decisions.note("kv_cache.max_seq_len", context, f"the context of {shortest.config.model.source}")
            cache = replace(cache, max_seq_len=context)
            self.models = [replace(model, config=replace(model.config, kv_cache=cache)) for model in self.models]

    def _member(self, key: str, expert: ExpertConfig) -> Expert:
        model = self.models[number := self._numbers[expert.model]]
        if expert.model and expert.model != model.config.model:
            self.decisions.note(f"{key}.model.revision", model.checkpoint.commit, revision_reason(model.checkpoint))
            expert = replace(expert, model=model.config.model)
        # The base model's stop tokens say nothing of another model's.
        stops = self._requested.sampling.stop_token_ids if self._requested.sampling and number else None
        if expert.sampling.get("stop_token_ids", stops) == "auto":
            tokens = model.end_tokens()
            self.decisions.note(f"{key}.sampling.stop_token_ids", tokens, "its checkpoint's end-of-sequence tokens")
            expert = replace(expert, sampling=FrozenMap({**expert.sampling, "stop_token_ids": tokens}))
        sampling: SamplingConfig = from_tree(SamplingConfig, to_tree(model.sampling) | to_tree(expert.sampling))
        with _under(key):
            refuse_foreign_tokens(sampling, model.spec.vocabulary)
            own: list[Scaled] = [(self._open_adapter(use.source), use.scale) for use in expert.adapters]
        if (uses := tuple(AdapterConfig(adapter.source, scale) for adapter, scale in own)) != expert.adapters:
            sources = [use.source for use in uses]
            self.decisions.note(f"{key}.adapters", sources, "the commits that they name in the cache or on the hub")
            expert = replace(expert, adapters=uses)
        adapters = AdapterSet.of([*(() if expert.model else model.adapters.named.values()), *own])
        return Expert(
            expert, replace(model, config=replace(model.config, sampling=sampling), adapters=adapters), number
        )

    def _refuse_foreign_vectors(self) -> None:
        hidden = self.models[0].spec.hidden
        for name, voice in self.voices.items() if self.task.router and self.task.router.vectors == "hidden" else ():
            if isinstance(voice.embedding, tuple) and (width := len(voice.embedding)) != hidden:
                problem = f"the embedding of {name} has {width} numbers, but the base model's hidden state has {hidden}"
                raise refuse("task.router.vectors", problem)


def _refuse_mismatch(key: str, voice: Responder) -> None:
    first, *others = voice.members
    for other in others:
        widest = max(first.setup.spec.vocabulary, other.setup.spec.vocabulary)
        for token, own, foreign in differing_tokens(first.setup.tokenizer, other.setup.tokenizer, widest):
            problem = f"token {token} is {own!r} to {first.expert.id}, and {foreign!r} to {other.expert.id}"
            raise refuse(f"{key}.members", f"they must have the same tokenizer, but {problem}")
    with _under(f"{key}.members.0"):
        refuse_foreign_tokens(first.setup.sampling, voice.vocabulary)
    if voice.ensemble and voice.ensemble.agreement and voice.ensemble.agreement.top_k > voice.vocabulary:
        raise refuse(f"{key}.agreement.top_k", f"the members have only {voice.vocabulary} tokens")


@contextmanager
def _under(key: str) -> Iterator[None]:
    """Says whose adapter or setting a refusal is about."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError((Fault(f"{key}.{name}", problem) for name, problem in error.faults), error.advice) from error
    except InputError as error:
        raise refuse(key, str(error)) from error
