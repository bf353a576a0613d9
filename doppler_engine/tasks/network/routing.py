"""The router's vectors: given ones, or the base model's last hidden states, averaged over a text's tokens."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from doppler_engine.engine.probes.probes import Reading
from doppler_engine.engine.records import located
from doppler_engine.engine.request import Prompt, Request
from doppler_engine.errors import InputError
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.tasks.network.calls import RouteCall
from doppler_engine.tasks.network.experts import ExpertSet
from doppler_engine.tasks.network.runtime import ExpertRuntime


def tokens_to_embed(base: ResolvedModel, text: str) -> list[int]:
    tokens = base.tokenizer.encode(text, add_special_tokens=True)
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
        """Each comes with a name for errors. A text without tokens gets the zero vector."""
        named = list(texts)
        vectors, adaptation = [[0.0] * self._base.spec.hidden for _ in named], self._base.adapters.choose(None)

        def pool(names: dict[str, Any], readings: Iterable[Reading]) -> None:
            [reading] = readings
            vectors[names["sample"]] = np.ascontiguousarray(reading.values, np.float64).mean(axis=0).tolist()

        if self._core and named:
            self._core.observer.on_readings = pool
            # A scoring request reads all but its last token.
            prompts = {n: Prompt(name, [*tokens, 0], adaptation) for n, (name, tokens) in enumerate(named) if tokens}
            list(self._core.run(Request(prompt, n, scored=1, is_probed=True) for n, prompt in prompts.items()))
        return vectors


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """A zero vector scores 0."""
    lengths = math.hypot(*first), math.hypot(*second)
    if not all(lengths):
        return 0.0
    return math.fsum(a / lengths[0] * (b / lengths[1]) for a, b in zip(first, second, strict=True))
