"""The whole row of logits behind each scored token, for a comparison with another model."""

from collections import defaultdict, deque

from doppler_engine.arrays import Floats
from doppler_engine.graph.graph import Graph, Stage
from doppler_engine.runtime.diagnostics.probes import record_of
from doppler_engine.runtime.sequence import Sequence
from doppler_engine.runtime.steps import ScheduledStep


class LogitRows:
    """It holds a row only until that is taken."""

    def __init__(self, graph: Graph) -> None:
        self.record = record_of(graph, Stage("logits_final", None), None)
        self._rows: dict[Sequence, deque[Floats]] = defaultdict(deque)

    def add(self, graph: Graph, scheduled: ScheduledStep, ledger: Floats) -> None:
        rows = ledger[scheduled.step.outputs, graph.ledger[self.record.out]]
        for sequence, row in zip(scheduled.drawing, rows, strict=True):
            self._rows[sequence].append(row)

    def take(self, sequence: Sequence) -> Floats:
        row = self._rows[sequence].popleft()
        if not self._rows[sequence]:
            del self._rows[sequence]
        return row

    def clear(self) -> None:
        self._rows.clear()
