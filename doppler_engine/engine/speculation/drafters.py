"""What proposes tokens: the sequence's own n-grams, or a smaller model. Nothing here can change a result."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from doppler_engine.backends.interface import Plan
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import LAST_DRAWN, Step
from doppler_engine.config.sections import NgramSpeculationConfig
from doppler_engine.config.tree import FrozenMap
from doppler_engine.engine.scheduler import Scheduler
from doppler_engine.engine.sequence import Chunk, Sequence


class Draft(NamedTuple):
    chain: list[int]
    siblings: list[list[int]]  # for each token of the chain, others to try in its place


class Drafter(ABC):
    @abstractmethod
    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        """For each sequence, a chain of at most that many tokens."""

    def prefill(self, step: Step) -> None:
        """Sees the prompt tokens of each step."""
        return

    def accepted(self, counts: dict[Sequence, int]) -> None:
        """Hears how much of each chain was right, for the sequences that go on, before they move on."""
        return


class _Index:
    def __init__(self, lengths: range) -> None:
        self._lengths = lengths
        self.tokens: list[int] = []
        self._followers: dict[tuple[int, ...], int] = {}  # by n-gram, the position after its latest occurrence

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            self._followers |= dict.fromkeys(self._endings(), len(self.tokens))
            self.tokens.append(token)

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[-length:]) for length in self._lengths if length <= len(self.tokens)]

    def continuation(self, count: int) -> list[int]:
        start = next((self._followers[ending] for ending in self._endings() if ending in self._followers), None)
        if start is None:
            return []
        # A match near the end means that the text is repeating itself, so the draft goes round again.
        return [self.tokens[start + index % (len(self.tokens) - start)] for index in range(count)]


class NgramDrafter(Drafter):
    def __init__(self, settings: NgramSpeculationConfig) -> None:
        self._lengths = range(settings.max_ngram, settings.min_ngram - 1, -1)
        self._indices: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        drafts = {}
        for sequence, count in wanted.items():
            if sequence not in self._indices:
                self._indices[sequence] = _Index(self._lengths)
                self._indices[sequence].extend(sequence.prompt)
            index = self._indices[sequence]
            index.extend(sequence.drawn[len(index.tokens) - len(sequence.prompt) :])
            drafts[sequence] = Draft(index.continuation(count), [])
        return drafts


class ModelDrafter(Drafter):
    def __init__(self, plan: Plan, scheduler: Scheduler, temperature: float, vocabulary: int) -> None:
        self._plan = plan
        self._scheduler = scheduler
        self._temperature = temperature
        self._vocabulary = vocabulary
        self._drafts: dict[Sequence, Draft] = {}
        self._known: dict[Sequence, int] = {}  # each one's length before its draft

    def _submit(self, step: Step) -> None:
        # The target's head may have padding rows that this one lacks.
        is_foreign = (step.token_ids >= self._vocabulary) & (step.token_ids != LAST_DRAWN)
        samplers = {slot: self._own_sampler(sampler) for slot, sampler in step.new_samplers.items()}
        self._plan.submit(
            replace(
                step, token_ids=np.where(is_foreign, 0, step.token_ids), new_samplers=samplers, masks={}, adaptations={}
            )
        )

    def _own_sampler(self, target: Sampler) -> Sampler:
        """It draws with the target's noise, so the two agree wherever their distributions are close."""
        bias = FrozenMap(
            {token: value for token, value in target.settings.logit_bias.items() if token < self._vocabulary}
        )
        settings = replace(target.settings, temperature=self._temperature, logit_bias=bias)
        settings = replace(settings, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)
        return Sampler(settings, (), target.key)

    def prefill(self, step: Step) -> None:
        # Scored tokens enter the prefix cache too, so this model's cache needs them. Their logits it does not.
        self._submit(replace(step, outputs=step.outputs[: step.draws], targets=step.targets[:0]))
        self._plan.collect()

    def _chunk(self, sequence: Sequence, depth: int, token: int, outputs: int) -> Chunk:
        final = self._scheduler.capacity.own_state(sequence.slot, depth)
        if depth:
            return Chunk(sequence, [self._known[sequence] - 1 + depth], [token], outputs, final - 1, final, {})
        span = range(sequence.scheduled, sequence.known)
        return Chunk(sequence, span, sequence.drawn[-len(span) :], outputs, sequence.state, final, {})

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, Draft]:
        self._drafts = {sequence: Draft([], []) for sequence in wanted}
        self._known = {sequence: sequence.known for sequence in wanted}
        in_flight: deque[list[Sequence]] = deque()
        for depth in range(max(wanted.values())):
            if len(in_flight) == self._plan.max_in_flight:
                self._collect(in_flight.popleft())
            in_flight.append([sequence for sequence, count in wanted.items() if depth < count])
            chunks = [self._chunk(sequence, depth, LAST_DRAWN, 1) for sequence in in_flight[-1]]
            self._submit(self._scheduler.build(chunks).step)
        while in_flight:
            self._collect(in_flight.popleft())
        return self._drafts

    def _collect(self, sequences: list[Sequence]) -> None:
        draws = self._plan.collect()
        for sequence, token, likeliest in zip(
            sequences, draws.token_ids.tolist(), draws.top_token_ids.tolist(), strict=True
        ):
            self._drafts[sequence].chain.append(token)
            others = [other for other in likeliest if other != token]
            self._drafts[sequence].siblings.append(others[: self._scheduler.capacity.draft_siblings])

    def accepted(self, counts: dict[Sequence, int]) -> None:
        """A chain's last token was never fed to this model, which needs it now if it was right."""
        chunks = [
            self._chunk(sequence, count, self._drafts[sequence].chain[-1], 0)
            for sequence, count in counts.items()
            if count and count == len(self._drafts[sequence].chain)
        ]
        if chunks:
            self.prefill(self._scheduler.build(chunks).step)
