"""Drafts from a smaller model. Its cache mirrors the target's, under the same page tables and state slots."""

from collections import deque
from dataclasses import replace

import numpy as np

from doppler_engine.backends.interface import Plan
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import LAST_DRAWN, Step
from doppler_engine.config.tree import FrozenMap
from doppler_engine.runtime.scheduler import Scheduler
from doppler_engine.runtime.sequence import Sequence
from doppler_engine.runtime.speculation.drafter import Draft, Drafter
from doppler_engine.runtime.steps import Chunk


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
        self._submit(step)
        self._plan.collect()

    def _share(self, sequence: Sequence, depth: int, token: int, outputs: int) -> Chunk:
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
            shares = [self._share(sequence, depth, LAST_DRAWN, 1) for sequence in in_flight[-1]]
            self._submit(self._scheduler.build("generated", shares).step)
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
        shares = [
            self._share(sequence, count, self._drafts[sequence].chain[-1], 0)
            for sequence, count in counts.items()
            if count and count == len(self._drafts[sequence].chain)
        ]
        if shares:
            self.prefill(self._scheduler.build("generated", shares).step)
