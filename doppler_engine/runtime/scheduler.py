"""Continuous batching with chunked prefill, in plain integers. It never needs to see a generated token."""

import heapq
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from doppler_engine.arrays import Words
from doppler_engine.backends.sampler import Sampler
from doppler_engine.backends.step import LAST_DRAWN, Capacity, Step, TokenClass
from doppler_engine.runtime.pages import prefix_keys
from doppler_engine.runtime.paging import Paging


@dataclass(eq=False)
class Sequence:
    """It either generates, with a sampler, or scores the `targets` that follow its prompt's last tokens."""

    prompt: list[int]
    sampler: Sampler | None
    max_draws: int
    targets: list[int]
    mask: Words | None = None  # the tokens that the next draw may give; its sample renews it after each one
    slot: int = -1
    page_keys: list[bytes] = field(default_factory=list)
    scheduled: int = 0  # positions that are cached or in a step
    steps_in_flight: int = 0
    has_ended: bool = False

    @property
    def prompt_left(self) -> int:
        return max(0, len(self.prompt) - self.scheduled)

    @property
    def first_output(self) -> int:
        """The first position whose logits are wanted."""
        return len(self.prompt) - max(1, len(self.targets))

    @property
    def positions(self) -> int:
        """The last token drawn is never fed back."""
        return len(self.prompt) + max(0, self.max_draws - 1)


@dataclass(frozen=True)
class ScheduledStep:
    step: Step
    members: list[Sequence]
    drawing: list[Sequence]  # in the order of the step's outputs


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_cache: bool) -> None:
        self._capacity = capacity
        self._prefix_cache = prefix_cache
        self.paging = Paging(capacity)
        self._free_slots = list(range(capacity.sequences))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.cached_tokens = 0  # all that the prefix cache has spared

    def add(self, sequence: Sequence) -> None:
        if self._prefix_cache:
            sequence.page_keys = prefix_keys(sequence.prompt, self._capacity.page_size)
        self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Schedule it no more. Its pages and slot come back once its steps in flight have ended."""
        if not sequence.has_ended:
            sequence.has_ended = True
            if sequence.slot < 0:
                self.waiting.remove(sequence)
            else:
                self._release_if_idle(sequence)

    def complete(self, scheduled: ScheduledStep) -> None:
        for sequence in scheduled.members:
            sequence.steps_in_flight -= 1
            self._release_if_idle(sequence)

    def next_step(self) -> ScheduledStep | None:
        """Prompts come first, so that the batch fills up before it decodes."""
        return self._prompt_step() or self._generated_step()

    def _prompt_step(self) -> ScheduledStep | None:
        unfinished = deque(sequence for sequence in self.running if sequence.prompt_left and not sequence.has_ended)
        shares: list[tuple[Sequence, range]] = []
        room = self._capacity.prompt_tokens
        while room and (sequence := unfinished.popleft() if unfinished else self._admit()):
            positions = self._advance(sequence, min(room, sequence.prompt_left))
            shares.append((sequence, positions))
            room -= len(positions)
            # Later sequences can share these at once: each layer writes the step's keys before it attends.
            self.paging.publish(sequence.slot, positions, sequence.page_keys)
        token_ids = [token for owner, span in shares for token in owner.prompt[span.start : span.stop]]
        return self._step("prompt", shares, token_ids)

    def _generated_step(self) -> ScheduledStep | None:
        active = [
            sequence for sequence in self.running if not sequence.has_ended and sequence.scheduled < sequence.positions
        ]
        # A mask follows from the token before it. All wait for that, since a split batch would read the weights twice.
        if any(sequence.mask is not None and sequence.steps_in_flight for sequence in active):
            return None
        return self._step(
            "generated", [(sequence, self._advance(sequence, 1)) for sequence in active], [LAST_DRAWN] * len(active)
        )

    def _advance(self, sequence: Sequence, tokens: int) -> range:
        span = range(sequence.scheduled, sequence.scheduled + tokens)
        self.paging.cover(sequence.slot, span)
        sequence.scheduled = span.stop
        sequence.steps_in_flight += 1
        return span

    def _step(
        self, token_class: TokenClass, shares: list[tuple[Sequence, range]], token_ids: list[int]
    ) -> ScheduledStep | None:
        if not shares:
            return None
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        targets: list[int] = []
        drawing: list[Sequence] = []
        for sequence, span in shares:
            positions += span
            slots += [sequence.slot] * len(span)
            if (wanted := min(len(span), span.stop - sequence.first_output)) > 0:
                outputs += range(len(positions) - wanted, len(positions))
                targets += sequence.targets[: span.stop - sequence.first_output][-wanted:]
                drawing += [sequence] * wanted
        starting = drawing if token_class == "prompt" else ()
        step = Step(
            token_class=token_class,
            token_ids=np.array(token_ids, np.int64),
            positions=np.array(positions, np.int64),
            sequences=np.array(slots, np.int64),
            page_tables=self.paging.tables[: max(slots) + 1],
            outputs=np.array(outputs, np.int64),
            targets=np.array(targets, np.int64),
            new_samplers={sequence.slot: sequence.sampler for sequence in starting if sequence.sampler},
            masks={row: sequence.mask for row, sequence in enumerate(drawing) if sequence.mask is not None},
        )
        return ScheduledStep(step, [sequence for sequence, _ in shares], drawing)

    def _admit(self) -> Sequence | None:
        """Start the longest-waiting sequence, if there are pages for all that it may generate."""
        if not self.waiting or not self._free_slots:
            return None
        sequence, page_size = self.waiting[0], self._capacity.page_size
        # A token whose logits are wanted is always computed.
        shareable = sequence.page_keys[: sequence.first_output // page_size]
        if (cached := self.paging.open(self._free_slots[0], sequence.positions, shareable)) is None:
            return None
        sequence.slot, sequence.scheduled = heapq.heappop(self._free_slots), cached
        self.cached_tokens += cached
        self.running.append(self.waiting.popleft())
        return sequence

    def _release_if_idle(self, sequence: Sequence) -> None:
        if sequence.has_ended and not sequence.steps_in_flight:
            self.running.remove(sequence)
            self.paging.close(sequence.slot)
            heapq.heappush(self._free_slots, sequence.slot)
