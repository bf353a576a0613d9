"""The router's vectors: given ones, or the base model's last hidden states, averaged over a text's tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from doppler_engine.engine.probes.probes import Reading
from doppler_engine.engine.records import located
from doppler_engine.engine.sample import Window
from doppler_engine.errors import InputError
from doppler_engine.loading.resolve import Setup
from doppler_engine.tasks.network.choosing import cosine
from doppler_engine.tasks.network.experts import ExpertSet
from doppler_engine.tasks.network.requests import RouteCall
from doppler_engine.tasks.network.runtime import ExpertRuntime, Use


def tokens_to_embed(base: Setup, text: str) -> list[int]:
    tokens = base.tokenizer.encode(text, add_special_tokens=True)
    if len(tokens) > (most := base.config.kv_cache.max_seq_len):
        raise InputError(f"the router's text has {len(tokens)} tokens, more than kv_cache.max_seq_len={most}")
    if tokens:
        base.refuse_foreign(tokens)
    return tokens


def described_voices(roster: ExpertSet) -> dict[str, list[int]]:
    """The tokens of each embedding that is a text."""
    found = {}
    for name, voice in roster.voices.items():
        if isinstance(voice.embedding, str):
            with located(f"the embedding of {name}"):
                found[name] = tokens_to_embed(roster.models[0], voice.embedding)
    return found


class Router:
    def __init__(self, roster: ExpertSet, rig: ExpertRuntime) -> None:
        self._base, self._machine = roster.models[0], rig.machines.get(Use(0, "embed"))
        described = described_voices(roster)
        self._vectors: dict[str, Sequence[float]] = dict(zip(described, self._embed(described.items()), strict=True))
        self._vectors |= {
            name: own.embedding for name, own in roster.voices.items() if isinstance(own.embedding, tuple)
        }

    def answer(self, routes: list[RouteCall]) -> dict[RouteCall, dict[str, float] | InputError]:
        if not self._machine:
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
        vectors: list[list[float]] = []
        windows = []
        for name, tokens in texts:
            if tokens:
                # A window reads all but its last token, and scores that one.
                names = {"id": name, "sample": len(vectors), "window": 0}
                windows.append(Window(names, [*tokens, 0], 1, self._base.adapters.choose(None)))
            vectors.append([0.0] * self._base.spec.hidden)

        def pool(names: dict[str, Any], readings: Iterable[Reading]) -> None:
            [reading] = readings
            vectors[names["sample"]] = np.ascontiguousarray(reading.values, np.float64).mean(axis=0).tolist()

        if self._machine:
            self._machine.observer.on_readings = pool
            list(self._machine.batcher.run(windows))
        return vectors
