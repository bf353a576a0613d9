"""A task's experts and ensembles, each with its checkpoint, adapters and settings, short of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.config.sections import SamplingConfig
from doppler_engine.config.tree import FrozenMap, from_tree, to_tree
from doppler_engine.errors import ConfigError, Fault, InputError, refuse
from doppler_engine.loading.adapters import AdapterSet, Scaled
from doppler_engine.loading.model import STOP_TOKENS, ResolvedModel, open_model, revision_reason, standing_at
from doppler_engine.loading.resolve import pinned_adapters, refuse_foreign_tokens, refuse_idle_limit, resolve
from doppler_engine.loading.tokenizer import differing_tokens
from doppler_engine.tasks.network.config import Embedding, EnsembleConfig, ExpertConfig, NetworkConfig
from doppler_engine.tasks.task import RunContext


@dataclass(frozen=True)
class Expert:
    config: ExpertConfig
    model: ResolvedModel  # with its own adapters and sampling settings
    number: int  # of its checkpoint, among the set's `models`


@dataclass(frozen=True)
class Responder:
    """What a node can name: one expert, or an ensemble."""

    members: tuple[Expert, ...]
    ensemble: EnsembleConfig | None
    embedding: Embedding

    @property
    def vocabulary(self) -> int:
        """Heads may be padded to different widths, and only what all of them have is merged."""
        return min(member.model.spec.vocabulary for member in self.members)


class ExpertSet:
    """The experts of a network or a search, with every `auto` decided. The first of `models` is the base model."""

    def __init__(self, config: Config[NetworkConfig], context: RunContext) -> None:
        base, task = resolve(config, context.models, context.decisions), config.task
        self.decisions, self._requested = context.decisions, config
        self._open_adapter = cache(open_adapter)
        self.models = [base]
        self._numbers = dict.fromkeys((None, config.model, base.config.model), 0)
        for index, model in enumerate(expert.model for expert in task.experts):
            if not model or model in self._numbers:
                continue
            self._numbers[model] = number = len(self.models)
            with standing_at(f"task.experts.{index}.model", vars(model)):
                other = open_model(replace(base.config, model=model, adapters=()), context.models, f"expert {number}")
            pinned = replace(model, revision=other.checkpoint.commit)
            self.models.append(replace(other, config=replace(other.config, model=pinned)))
        self._share_context()
        members = {each.id: self._member(f"task.experts.{index}", each) for index, each in enumerate(task.experts)}
        self.responders = {
            name: Responder((member,), None, member.config.embedding) for name, member in members.items()
        }
        for index, ensemble in enumerate(task.ensembles):
            self.responders[ensemble.id] = responder = Responder(
                tuple(map(members.__getitem__, ensemble.members)), ensemble, ensemble.embedding
            )
            _refuse_mismatch(f"task.ensembles.{index}", responder)
        task = replace(base.config.task, experts=tuple(member.config for member in members.values()))
        self.config: InferenceConfig[NetworkConfig] = replace(self.models[0].config, task=task)
        self.task = self.config.task
        if task.router and task.router.vectors == "hidden":
            self._refuse_foreign_vectors()

    def files(self) -> dict[Path, str]:
        own = (member.model for responder in self.responders.values() for member in responder.members)
        return {path: role for model in (*self.models, *own) for path, role in model.files().items()}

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
            tokens = model.stop_tokens()
            self.decisions.note(f"{key}.sampling.stop_token_ids", tokens, f"its checkpoint's {STOP_TOKENS}")
            expert = replace(expert, sampling=FrozenMap({**expert.sampling, "stop_token_ids": tokens}))
        form = self._requested.sampling.reasoning_format if self._requested.sampling and number else None
        if expert.sampling.get("reasoning_format", form) == "auto":
            found = self.decisions.note(
                f"{key}.sampling.reasoning_format", model.reasoning_format(), "by its chat template"
            )
            expert = replace(expert, sampling=FrozenMap({**expert.sampling, "reasoning_format": found}))
        sampling: SamplingConfig = from_tree(SamplingConfig, to_tree(model.sampling) | to_tree(expert.sampling))
        with _under(key):
            refuse_foreign_tokens(sampling, model.spec.vocabulary)
            refuse_idle_limit(sampling, is_constrained=False)
            own: list[Scaled] = [(self._open_adapter(use.source), use.scale) for use in expert.adapters]
        expert = replace(expert, adapters=pinned_adapters(f"{key}.adapters", expert.adapters, own, self.decisions))
        adapters = AdapterSet.of([*(() if expert.model else model.adapters.named.values()), *own])
        return Expert(
            expert, replace(model, config=replace(model.config, sampling=sampling), adapters=adapters), number
        )

    def _refuse_foreign_vectors(self) -> None:
        hidden = self.models[0].spec.hidden
        for name, responder in self.responders.items():
            if isinstance(responder.embedding, tuple) and (width := len(responder.embedding)) != hidden:
                problem = f"the embedding of {name} has {width} numbers, but the base model's hidden state has {hidden}"
                raise refuse("task.router.vectors", problem)


def _refuse_mismatch(key: str, responder: Responder) -> None:
    first, *others = responder.members
    for other in others:
        widest = max(first.model.spec.vocabulary, other.model.spec.vocabulary)
        for token, own, foreign in differing_tokens(first.model.tokenizer, other.model.tokenizer, widest):
            problem = f"token {token} is {own!r} to {first.config.id}, and {foreign!r} to {other.config.id}"
            raise refuse(f"{key}.members", f"they must have the same tokenizer, but {problem}")
    with _under(f"{key}.members.0"):
        refuse_foreign_tokens(first.model.sampling, responder.vocabulary)
    if (
        responder.ensemble
        and responder.ensemble.agreement
        and responder.ensemble.agreement.top_k > responder.vocabulary
    ):
        raise refuse(f"{key}.agreement.top_k", f"the members have only {responder.vocabulary} tokens")


@contextmanager
def _under(key: str) -> Iterator[None]:
    """Says whose adapter or setting a refusal is about."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError((Fault(f"{key}.{name}", problem) for name, problem in error.faults), error.advice) from error
    except InputError as error:
        raise refuse(key, str(error)) from error
