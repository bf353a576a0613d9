"""Adds the config's diagnostics to a graph, and reads what each step brings back."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.arrays import Ints
from doppler_engine.backends.capacity import TokenClass
from doppler_engine.backends.interface import Observations, Timing
from doppler_engine.config.views import DiagnosticsConfig
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.observing import with_observers
from doppler_engine.runtime.diagnostics.expert_load import ExpertLoad
from doppler_engine.runtime.diagnostics.guard import FinitenessGuard
from doppler_engine.runtime.diagnostics.logits import LogitRows
from doppler_engine.runtime.diagnostics.probes import Catch, Reading, find_taps
from doppler_engine.runtime.sequence import Sequence
from doppler_engine.runtime.steps import ScheduledStep


class TracedStep(NamedTuple):
    number: int
    token_class: TokenClass
    tokens: int
    timings: list[Timing]


class Observer:
    def __init__(self, settings: DiagnosticsConfig, graph: Graph, positions: int, keeps_logits: bool) -> None:
        self._taps = find_taps(settings.probes, graph, positions)
        self._guard = FinitenessGuard(graph) if settings.finiteness_guard else None
        checks = self._guard.checks.values() if self._guard else ()
        self.logits = LogitRows(graph) if keeps_logits else None
        graph = with_observers(graph, [self.logits.record] if self.logits else [])
        self.graph = with_observers(graph, [*checks, *(record for tap in self._taps for record in tap.records)])
        self.expert_load = ExpertLoad(self.graph)
        self.trace: deque[TracedStep] = deque(maxlen=settings.trace.max_steps if settings.trace else 0)
        self.on_readings: Callable[[dict[str, Any], Iterable[Reading]], None] = lambda names, readings: None
        self._catches: dict[Sequence, Catch] = {}
        self._steps = 0

    def reset(self) -> None:
        self.expert_load.reset()
        self.trace.clear()
        if self.logits:
            self.logits.clear()
        self._steps = 0

    def see(
        self, scheduled: ScheduledStep, observations: Observations, members: Collection[Sequence], tokens: Ints | None
    ) -> dict[Sequence, str]:
        """Looks only at those members and, if given, only at those tokens. Returns what the guard found."""
        step, ledger = scheduled.step, observations.ledger
        if observations.timings:
            self.trace.append(TracedStep(self._steps, step.token_class, len(step.positions), observations.timings))
        self._steps += 1
        if not ledger.size:
            return {}
        if self.logits:
            self.logits.add(self.graph, scheduled, ledger)
        if tokens is None:
            ended = [member.slot for member in scheduled.members if member not in members]
            tokens = np.flatnonzero(~np.isin(step.sequences, ended)) if ended else np.arange(len(ledger))
        self.expert_load.add(ledger[tokens] if len(tokens) < len(ledger) else ledger)
        findings = {}
        for member in members if self._taps or self._guard else ():
            rows = tokens[step.sequences[tokens] == member.slot]
            own = self.graph, ledger[rows], step.positions[rows], np.flatnonzero(np.isin(rows, step.outputs))
            if self._taps:
                self._catches.setdefault(member, Catch(self._taps, len(member.prompt))).add(*own)
            if self._guard and (finding := self._guard.finding(*own, len(member.prompt))):
                findings[member] = finding
        return findings

    def hand_over(self, sequence: Sequence, names: dict[str, Any]) -> None:
        if catch := self._catches.pop(sequence, None):
            self.on_readings(names, catch.readings())

    def forget(self, sequence: Sequence) -> None:
        self._catches.pop(sequence, None)
