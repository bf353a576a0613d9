"""The decode loop of ensembles: all members take a step, their logits are merged, and all get the token drawn."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from doppler_engine.arrays import Words, ceil_div
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.interface import Backend
from doppler_engine.backends.step import Step
from doppler_engine.engine.ensembles.sample import LIKELIEST, EnsembleMember, EnsembleSample, fit_together
from doppler_engine.engine.machine import Machine
from doppler_engine.engine.sequence import ScheduledStep, Sequence
from doppler_engine.errors import RunError


class Lockstep:
    """It takes turns with the machines' batchers, on their plans and schedulers, and so shares their prefix caches."""

    def __init__(self, backend: Backend, machines: list[Machine], vocabulary: int) -> None:
        """The first `vocabulary` logits of each member are merged."""
        self._machines = machines
        self._vocabulary = vocabulary
        capacity = machines[0].scheduler.capacity
        # A scored token is compared with the likeliest one.
        self._capacity: Capacity = replace(capacity, top_logprobs=max(1, capacity.top_logprobs))
        widest = max(machine.observer.graph.logits.width for machine in machines)
        self.merger = backend.merger(Seating(len(machines) * capacity.sequences, vocabulary, widest), self._capacity)

    def run(self, groups: Iterable[EnsembleSample]) -> None:
        """Until the sample of each has its result."""
        try:
            for machine in self._machines:
                machine.batcher.drain()
            self._run(deque(groups))
        except BaseException:
            for machine in self._machines:
                machine.batcher.stop("an ensemble's step failed or was interrupted")
            raise

    def _run(self, waiting: deque[EnsembleSample]) -> None:
        running: dict[int, EnsembleSample] = {}  # by slot in the merger
        voters: dict[Sequence, tuple[EnsembleSample, EnsembleMember]] = {}
        while waiting or running:
            # Those that join must come after this step, since their prompts give them logits too.
            for machine in self._machines:
                if scheduled := machine.scheduler.next_step():
                    self._take_step(machine, scheduled, voters)
            free = deque(slot for slot in range(self._capacity.sequences) if slot not in running)
            while waiting and free and fit_together([*running.values(), waiting[0]]):
                running[free.popleft()] = group = waiting.popleft()
                for voter in group.voters:
                    voters[voter.sequence] = group, voter
                    voter.machine.scheduler.add(voter.sequence)
            for machine in self._machines:
                cached = machine.scheduler.cached_tokens
                while scheduled := machine.scheduler.prompt_step():
                    self._take_step(machine, scheduled, voters)
                machine.batcher.meter.cached_prompt_tokens += machine.scheduler.cached_tokens - cached
            self._draw(running)
            for slot in [slot for slot, group in running.items() if group.sample.result]:
                for voter in running.pop(slot).voters:
                    voter.machine.scheduler.end(voter.sequence)
                    del voters[voter.sequence]

    def _take_step(
        self, machine: Machine, scheduled: ScheduledStep, voters: dict[Sequence, tuple[EnsembleSample, EnsembleMember]]
    ) -> None:
        step, plan, meter, started = scheduled.step, machine.plans[0], machine.batcher.meter, time.perf_counter()
        if step.token_class == "generated":
            step = replace(step, token_ids=np.array([member.drawn[-1] for member in scheduled.members], np.int64))
            meter.count_decode_step(step.positions, machine.scheduler.capacity)
        else:
            meter.prompt_tokens += len(step.token_ids)
        plan.submit(step)
        draws = plan.collect()
        first_seat = self._machines.index(machine) * self._capacity.sequences
        seats = {row: first_seat + sequence.slot for row, sequence in enumerate(scheduled.drawing)}
        self.merger.seat(plan.logits_in_place(), seats)
        for sequence, finding in machine.observer.see(scheduled, plan.observations, scheduled.members, None).items():
            raise _failure(*voters[sequence], finding)
        for row, sequence in enumerate(scheduled.drawing):
            if not draws.finite[row]:
                raise _failure(*voters[sequence], "the logits are NaN or infinite")
            voters[sequence][1].latest = seats[row], draws, row
        machine.scheduler.complete(scheduled)
        meter.seconds[step.token_class] += time.perf_counter() - started

    def _draw(self, running: dict[int, EnsembleSample]) -> None:
        started = time.perf_counter()
        draws = self.merger.draw(self._merging_step(running), [group.merge() for group in running.values()])
        seconds = (time.perf_counter() - started) / len(running)
        for row, group in enumerate(running.values()):
            if not draws.finite[row]:
                raise RunError(f"{group.sample}: the merged logits are infinite; raise the ensemble's temperature")
            meter = group.voters[0].machine.batcher.meter
            meter.seconds["generated" if group.drawn else "prompt"] += seconds
            if group.sample.sequence.sampler:
                meter.count_draw("generated" if group.drawn else "prompt")
                meter.first_token_seconds = meter.first_token_seconds or sum(meter.seconds.values())
            group.drawn.append(int(draws.token_ids[row]))
            group.sample.accept(draws, row)

    def _merging_step(self, running: dict[int, EnsembleSample]) -> Step:
        """A token to be scored is the only one that its mask allows. A mask leaves log-probabilities as they are."""
        groups, capacity = running.values(), self._capacity
        return Step(
            token_class="generated",
            token_ids=np.zeros(len(groups), np.int64),
            positions=np.array([group.position for group in groups], np.int64),
            sequences=np.array(list(running), np.int64),
            page_tables=np.zeros((max(running) + 1, len(capacity.pools), capacity.pages_per_sequence), np.int64),
            outputs=np.arange(len(groups)),
            targets=np.empty(0, np.int64),
            new_samplers={
                slot: group.sample.sequence.sampler or LIKELIEST for slot, group in running.items() if not group.drawn
            },
            masks={
                row: self._only(targets[len(group.drawn)])
                for row, group in enumerate(groups)
                if (targets := group.sample.sequence.targets)
            },
            states=None,
            drafting=None,
            adaptations={},
        )

    def _only(self, token: int) -> Words:
        mask = np.zeros(ceil_div(self._vocabulary, 32), np.uint32)
        mask[token // 32] = 1 << token % 32
        return mask

    def close(self) -> None:
        self.merger.close()


def _failure(group: EnsembleSample, voter: EnsembleMember, finding: str) -> RunError:
    return RunError(
        f"{group.sample}, in member {group.voters.index(voter)} of its ensemble: {finding}; check the weights"
    )
