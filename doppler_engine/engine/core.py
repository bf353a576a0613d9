"""The decode loop: keeps steps in flight, and hands each drawn token to its sample."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from doppler_engine.backends.capacity import TokenClass
from doppler_engine.backends.interface import Plan
from doppler_engine.backends.step import Draws
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.engine.sample import R, Sample
from doppler_engine.engine.scheduler import Scheduler
from doppler_engine.engine.sequence import ScheduledStep, Sequence
from doppler_engine.engine.speculation.verifier import Verifier
from doppler_engine.engine.stats import StepStats
from doppler_engine.errors import MigrationError, RunError
from doppler_engine.graph.adaptation import Adaptation

# Finished samples wait for earlier ones. This many for each slot keep the batch full and memory flat.
_WINDOW_PER_SLOT = 64
_IDLE_ADAPTATIONS = 32  # that stay on the device for later samples


class Occupancy(NamedTuple):
    running_samples: int
    waiting_samples: int
    pages_in_use: int  # not those that only the prefix cache keeps


class Batcher:
    def __init__(self, plan: Plan, scheduler: Scheduler, verifier: Verifier | None, observer: Observer) -> None:
        self._observer = observer
        self._plan = plan
        self._capacity = scheduler.capacity
        self._scheduler = scheduler
        self._verifier = verifier
        self._samples: dict[Sequence, Sample[Any]] = {}
        self._in_flight: deque[ScheduledStep] = deque()
        self._dropped: list[Sample[Any]] = []
        self._unusable: str | None = None
        self._held: dict[bytes, Adaptation] = {}
        self.meter = StepStats()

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
                    self.add(sample)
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
                    self.give_up(head)
                else:
                    self.advance()
        finally:
            self.drop(window)

    def drop(self, samples: Iterable[Sample[Any]]) -> None:
        """Compute no more of these. Their pages come back once their steps in flight have ended."""
        self._dropped += samples
        # The garbage collector may close a dropped stream at any moment, even while a step is being built.
        if not self._unusable:
            self._end_dropped()

    def give_up(self, failed: Sample[Any]) -> NoReturn:
        self.stop("NaN or infinity may have reached the prefix cache; make a new Engine")
        self._observer.hand_over(failed.sequence, failed.names)
        overflow = ", or try kv_cache.dtype=f32" if self._capacity.cache_dtype == "f16" else ""
        raise RunError(f"{failed}: {failed.failure}; check the weights{overflow}")

    @property
    def is_busy(self) -> bool:
        return bool(self._samples or self._in_flight)

    @property
    def occupancy(self) -> Occupancy:
        scheduler = self._scheduler
        return Occupancy(len(scheduler.running), len(scheduler.waiting), sum(scheduler.paging.pages_in_use))

    def start_over(self) -> bool:
        """Get ready for another run, with the prefix cache as it is. False if the last run left it unfit."""
        if self._unusable or self._samples:
            return False
        self.drain()
        self.meter = StepStats()
        self._observer.reset()
        return True

    def drain(self) -> None:
        """Once its samples have ended, wait for the steps that ran ahead. The plan is then free for other work."""
        while self._in_flight:
            self.advance()

    def stop(self, reason: str) -> None:
        self._unusable = reason

    def hold(self, adaptations: Iterable[Adaptation | None]) -> None:
        """Have the plan hold these and those of unfinished samples, and free the rest. A failure changes nothing."""
        if self._unusable:
            raise RunError(self._unusable)
        needed = [*(sequence.adaptation for sequence in self._samples), *adaptations]
        wanted = {adaptation.digest: adaptation for adaptation in needed if adaptation}
        if wanted.keys() != self._held.keys():
            self._plan.hold(list(wanted.values()))
            self._held = wanted

    def add(self, sample: Sample[Any]) -> None:
        """For a loop other than `run`: call `advance` while it `is_busy`, and watch the sample."""
        if (adaptation := sample.sequence.adaptation) and adaptation.digest not in self._held:
            self.hold([*list(self._held.values())[-_IDLE_ADAPTATIONS:], adaptation])
        self._samples[sample.sequence] = sample
        self._scheduler.add(sample.sequence)

    def _end(self, sample: Sample[Any]) -> None:
        self._scheduler.end(sample.sequence)
        self._samples.pop(sample.sequence, None)

    def _end_dropped(self) -> None:
        while self._dropped:
            self._end(sample := self._dropped.pop())
            self._observer.forget(sample.sequence)

    def advance(self) -> None:
        """Top up the steps in flight, then take the oldest one's tokens."""
        if self._unusable:
            raise RunError(self._unusable)
        # An error or Ctrl-C in here leaves the scheduler and the device out of step.
        self._unusable = "an earlier step failed or was interrupted; make a new Engine"
        started = time.perf_counter()
        try:
            self._top_up()
        except MigrationError:
            self._unusable = None
            raise
        oldest = self._in_flight.popleft()
        self._settle(oldest, self._plan.collect())
        self._scheduler.complete(oldest)
        self.meter.seconds[oldest.step.token_class] += time.perf_counter() - started
        if self.meter.first_tokens and self.meter.first_token_seconds is None:
            self.meter.first_token_seconds = sum(self.meter.seconds.values())
        self._end_dropped()
        self._unusable = None

    def _top_up(self) -> None:
        scheduler, source = self._scheduler, self._verifier or self._scheduler
        cached, parkings = scheduler.cached_tokens, scheduler.parkings
        while len(self._in_flight) < self._plan.max_in_flight and (scheduled := source.next_step()):
            self._plan.submit(scheduled.step)
            self._in_flight.append(scheduled)
        self.meter.cached_prompt_tokens += scheduler.cached_tokens - cached
        self.meter.parkings += scheduler.parkings - parkings

    def _settle(self, scheduled: ScheduledStep, draws: Draws) -> None:
        """Tokens that ran ahead of their sequence's end, and drafts that were wrong, leave no trace."""
        step, meter = scheduled.step, self.meter
        samples = {sequence: self._samples[sequence] for sequence in scheduled.members if not sequence.has_ended}

        def accept(row: int) -> None:
            self._accept(samples[scheduled.drawing[row]], draws, row, step.token_class)

        if self._verifier and step.drafting:
            tokens = step.outputs[self._verifier.settle(accept, meter)]
        else:
            tokens = None
            for row, sequence in enumerate(scheduled.drawing):
                if not sequence.has_ended:
                    accept(row)
        if step.token_class == "prompt":
            meter.prompt_tokens += len(step.token_ids)
        else:
            meter.count_decode_step(step.positions, self._capacity)
        for sequence, finding in self._observer.see(scheduled, self._plan.observations, samples.keys(), tokens).items():
            self._fail(samples[sequence], finding)

    def _accept(self, sample: Sample[Any], draws: Draws, row: int, token_class: TokenClass) -> None:
        if not draws.finite[row]:
            self._fail(sample, "the logits are NaN or infinite (diagnostics.finiteness_guard=true says where)")
            return
        if sample.sequence.sampler:
            sample.sequence.drawn.append(int(draws.token_ids[row]))
            self.meter.count_draw(token_class)
        sample.accept(draws, row)
        if sample.result:
            self._end(sample)

    def _fail(self, sample: Sample[Any], failure: str) -> None:
        sample.result, sample.failure = None, failure
        self._end(sample)
