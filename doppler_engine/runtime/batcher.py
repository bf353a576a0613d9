"""The decode loop: keeps steps in flight, and hands each drawn token to its sample."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from doppler_engine.backends.interface import Plan
from doppler_engine.backends.step import Capacity, Draws
from doppler_engine.errors import RunError
from doppler_engine.runtime.diagnostics.observer import Observer
from doppler_engine.runtime.meter import Meter
from doppler_engine.runtime.sample import R, Sample
from doppler_engine.runtime.scheduler import ScheduledStep, Scheduler, Sequence

# Finished samples wait for earlier ones. This many for each slot keep the batch full and memory flat.
_WINDOW_PER_SLOT = 64


class Batcher:
    def __init__(self, plan: Plan, capacity: Capacity, prefix_cache: bool, observer: Observer) -> None:
        self._observer = observer
        self._plan = plan
        self._capacity = capacity
        self._scheduler = Scheduler(capacity, prefix_cache)
        self._samples: dict[Sequence, Sample[Any]] = {}
        self._in_flight: deque[ScheduledStep] = deque()
        self._unusable: str | None = None
        self.meter = Meter()

    def run(self, samples: Iterable[Sample[R]]) -> Iterator[str | R]:
        """For each sample in turn, the pieces of its text and then its result. Later samples run meanwhile."""
        source, slots = iter(samples), self._capacity.sequences
        window: deque[Sample[R]] = deque()
        sent = 0
        try:
            while True:
                while not window or (len(self._scheduler.waiting) < slots and len(window) < slots * _WINDOW_PER_SLOT):
                    if (sample := next(source, None)) is None:
                        break
                    self._samples[sample.sequence] = sample
                    self._scheduler.add(sample.sequence)
                    window.append(sample)
                if not window:
                    break
                head = window[0]
                if sent < len(head.pieces):
                    sent += 1
                    yield head.pieces[sent - 1]
                elif head.result:
                    window.popleft()
                    sent = 0
                    self._observer.hand_over(head.sequence, head.names)
                    yield head.result
                elif head.failure:
                    self.stop("NaN or infinity may have reached the prefix cache; make a new Engine")
                    self._observer.hand_over(head.sequence, head.names)
                    raise RunError(f"{head}: {head.failure}; try kv_cache.dtype=f32, and check the weights")
                else:
                    self._advance()
        finally:
            for sample in window:
                self._end(sample)
                self._observer.forget(sample.sequence)

    def stop(self, reason: str) -> None:
        self._unusable = reason

    def _end(self, sample: Sample[Any]) -> None:
        self._scheduler.end(sample.sequence)
        self._samples.pop(sample.sequence, None)

    def _advance(self) -> None:
        """Top up the steps in flight, then take the oldest one's tokens."""
        if self._unusable:
            raise RunError(self._unusable)
        # An error or Ctrl-C in here leaves the scheduler and the device out of step.
        self._unusable = "an earlier step failed or was interrupted; make a new Engine"
        started, cached = time.perf_counter(), self._scheduler.cached_tokens
        while len(self._in_flight) < self._plan.max_in_flight and (scheduled := self._scheduler.next_step()):
            self._plan.submit(scheduled.step)
            self._in_flight.append(scheduled)
        self.meter.cached_prompt_tokens += self._scheduler.cached_tokens - cached
        oldest = self._in_flight.popleft()
        draws = self._plan.collect()
        findings = self._observer.see(oldest, self._plan.observations)
        self._scheduler.complete(oldest)
        self._count(oldest)
        for sequence, finding in findings.items():
            self._fail(self._samples[sequence], finding)
        self._hand_out(oldest, draws)
        self.meter.seconds[oldest.step.token_class] += time.perf_counter() - started
        if self.meter.first_tokens and self.meter.first_token_seconds is None:
            self.meter.first_token_seconds = sum(self.meter.seconds.values())
        self._unusable = None

    def _hand_out(self, scheduled: ScheduledStep, draws: Draws) -> None:
        for row, sequence in enumerate(scheduled.drawing):
            # A step that ran ahead of a stop has no sample any more.
            if sample := self._samples.get(sequence):
                if not draws.finite[row]:
                    self._fail(sample, "the logits are NaN or infinite (diagnostics.finiteness_guard=true says where)")
                    continue
                sample.accept(draws, row)
                if sample.result:
                    self._end(sample)

    def _fail(self, sample: Sample[Any], failure: str) -> None:
        sample.failure = failure
        self._end(sample)

    def _count(self, scheduled: ScheduledStep) -> None:
        meter, step = self.meter, scheduled.step
        wanted = [sequence for sequence in scheduled.drawing if sequence.sampler and not sequence.has_ended]
        if step.token_class == "prompt":
            meter.prompt_tokens += len(step.token_ids)
            meter.first_tokens += len(wanted)
        else:
            meter.decode_tokens += len(wanted)
            meter.count_decode_step(step.positions, self._capacity.windows)
