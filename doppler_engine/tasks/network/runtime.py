"""What a network runs on: a core for each of its models, the runners of its ensembles, and its router."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.engine.core import load_core
from doppler_engine.engine.ensembles.runner import EnsembleRunner
from doppler_engine.engine.probes.probes import Caught
from doppler_engine.engine.records import located
from doppler_engine.engine.request import Prompt, Request
from doppler_engine.errors import InputError
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.loading.resolve import size_rules
from doppler_engine.tasks.metrics import work_metrics
from doppler_engine.tasks.network.calls import RouteCall
from doppler_engine.tasks.network.experts import Expert, ExpertSet


class ExpertRuntime:
    """The cores and ensemble runners that `generating` and `scoring` need. The model cache frees them."""

    def __init__(
        self, experts: ExpertSet, models: ModelCache, generating: Collection[str], scoring: Collection[str]
    ) -> None:
        task = experts.config.task
        writers, scorers = defaultdict[int, list[Expert]](list), defaultdict[int, list[Expert]](list)
        merged: defaultdict[int, dict[int, None]] = defaultdict(dict)  # the models of ensembles, by their vocabulary
        for name, responder in experts.responders.items():
            # An ensemble scores a token at a time, as it generates.
            for expert in responder.members if name in generating or (name in scoring and responder.ensemble) else ():
                writers[expert.number].append(expert)
                if responder.ensemble:
                    merged[responder.vocabulary][expert.number] = None
            if name in scoring and not responder.ensemble:
                scorers[responder.members[0].number].append(responder.members[0])
        embeds = [0] if task.router and task.router.vectors == "hidden" else []
        users = {number: writers[number] + scorers[number] for number in sorted({*writers, *scorers, *embeds})}
        for number, own in users.items():  # all are checked before any weights load
            model = experts.models[number]
            graph = model.graph(model.config.kv_cache.max_seq_len)
            for expert in own:
                expert.model.adapters.check(graph, model.config.model.source, model.adapters)
        listed = [ensemble.agreement.top_k for ensemble in task.ensembles if ensemble.agreement]
        scheduler = experts.config.scheduler
        if merged and scheduler.max_batch == "auto":
            batch = max(size_rules()["ensemble_batch"], *(len(ensemble.members) for ensemble in task.ensembles))
            scheduler = replace(
                scheduler, max_batch=experts.decisions.note("scheduler.max_batch", batch, "for ensembles")
            )
        self.cores = {}
        for number, own in users.items():
            model, scores = experts.models[number], bool(scorers[number]) or number in embeds
            top = min(max(model.sampling.top_logprobs, int(scores), *listed), model.spec.vocabulary)
            options = CoreOptions(bool(writers[number]), scores, top, keeps_hidden=number in embeds)
            model = replace(model, config=replace(model.config, scheduler=scheduler))
            self.cores[number] = load_core(model, models, options, experts.decisions, None)
            self.cores[number].hold(expert.model.adapters.choose(None) for expert in own)
        self.ensembles: dict[int, EnsembleRunner] = {}
        for vocabulary, numbers in merged.items():
            cores = [self.cores[number] for number in numbers]
            build = partial(EnsembleRunner, cores, vocabulary)
            self.ensembles[vocabulary] = models.compiled(
                f"merger {vocabulary}", None, cores[0].placement.backends, build
            )

    @property
    def kernel_digests(self) -> dict[str, str]:
        parts = [core.kernel_digests for core in self.cores.values()]
        parts += [runner.merger.kernel_digests for runner in self.ensembles.values()]
        return {name: digest for part in parts for name, digest in part.items()}

    def metrics(self) -> dict[str, Any]:
        found = work_metrics(list(self.cores.values()))
        if found["peak_device_bytes"]:
            found["peak_device_bytes"] += sum(runner.merger.device_bytes for runner in self.ensembles.values())
        return found


def tokens_to_embed(base: ResolvedModel, text: str) -> list[int]:
    tokens = base.tokenizer.encode_prompt(text)
    if len(tokens) > (most := base.config.kv_cache.max_seq_len):
        raise InputError(f"the router's text has {len(tokens)} tokens, more than kv_cache.max_seq_len={most}")
    if tokens:
        base.refuse_foreign(tokens)
    return tokens


def described_responders(experts: ExpertSet) -> dict[str, list[int]]:
    """The tokens of each embedding that is a text."""
    found = {}
    for name, responder in experts.responders.items():
        if isinstance(responder.embedding, str):
            with located(f"the embedding of {name}"):
                found[name] = tokens_to_embed(experts.models[0], responder.embedding)
    return found


class Router:
    def __init__(self, experts: ExpertSet, runtime: ExpertRuntime) -> None:
        self._base, self._core = experts.models[0], runtime.cores.get(0)
        self._is_given = not experts.task.router or experts.task.router.vectors == "given"
        described = described_responders(experts)
        self._vectors: dict[str, Sequence[float]] = dict(zip(described, self._embed(described.items()), strict=True))
        self._vectors |= {
            name: own.embedding for name, own in experts.responders.items() if isinstance(own.embedding, tuple)
        }

    def answer(self, routes: list[RouteCall]) -> dict[RouteCall, dict[str, float] | InputError]:
        if self._is_given:
            return {route: self._cosines(route.question.record["metadata"]["embedding"]) for route in routes}
        replies: dict[RouteCall, dict[str, float] | InputError] = {}
        texts = {}
        for route in routes:
            try:
                texts[route] = route.question.id, tokens_to_embed(self._base, route.text)
            except InputError as error:
                replies[route] = error
        return replies | dict(zip(texts, map(self._cosines, self._embed(texts.values())), strict=True))

    def _cosines(self, query: Sequence[float]) -> dict[str, float]:
        return {name: cosine(query, vector) for name, vector in self._vectors.items()}

    def _embed(self, texts: Iterable[tuple[str | int, list[int]]]) -> list[list[float]]:
        """The mean last hidden state of each text, or zeros if it has no tokens. Its name is for errors."""
        named = list(texts)
        vectors, adaptation = [[0.0] * self._base.spec.hidden for _ in named], self._base.adapters.choose(None)

        def pool(caught: Caught) -> None:
            [reading] = caught.readings
            vectors[caught.request.sample] = np.ascontiguousarray(reading.values, np.float64).mean(axis=0).tolist()

        if self._core and named:
            self._core.observer.on_readings = pool
            # A scoring request reads all but its last token.
            prompts = {n: Prompt(name, [*tokens, 0], adaptation) for n, (name, tokens) in enumerate(named) if tokens}
            list(self._core.run(Request(prompt, n, scored=1, is_probed=True) for n, prompt in prompts.items()))
        return vectors


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """The cosine similarity, which is 0 for a zero vector."""
    lengths = math.hypot(*first), math.hypot(*second)
    if not all(lengths):
        return 0.0
    return math.fsum(a / lengths[0] * (b / lengths[1]) for a, b in zip(first, second, strict=True))
