"""The energy row head: each row's features relax towards the head's weights, and are then scored."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from doppler_engine.config.root import EnergyRoot
from doppler_engine.engine.results import Row
from doppler_engine.errors import RunError
from doppler_engine.loading.devices import Decisions
from doppler_engine.tasks.energy.config import DescentConfig, LoopConfig, RowHeadConfig
from doppler_engine.tasks.energy.head_files import read_input
from doppler_engine.tasks.energy.relaxation import L2Rows, RelaxationSpec
from doppler_engine.tasks.energy.relaxing import RelaxingTask
from doppler_engine.tasks.energy.results import ScoredRow


class ScoreRows(RelaxingTask):
    """All rows are one state, and nothing is read back until their last step."""

    def __init__(self, config: EnergyRoot, problem: RowHeadConfig, decisions: Decisions) -> None:
        self.config, self.decisions, self._problem = config, decisions, problem
        self._head, self._rows = read_input(problem, config.task.dtype)
        self.sample_count = len(self._rows)
        self.initial = np.concatenate([row.features for row in self._rows])
        self.spec = RelaxationSpec(
            energy=L2Rows(len(self.initial), self._head.weights, scale=1.0),
            dtype=config.task.dtype,
            optimizer=DescentConfig("descent", problem.step_size),
            clamp=None,
            loop=LoopConfig(problem.steps, 0, None, None, history_every=1, readback_every=problem.steps + 1),
        )

    def files(self) -> dict[Path, str]:
        return {Path(self._problem.manifest): "model", Path(self._problem.data): "input"}

    def run(self, wanted: range, folder: Path | None) -> Iterator[ScoredRow]:
        # A rank needs every row, whichever are wanted.
        self.relax()
        head, rows = self._head, self._rows
        squares, products = self.relaxation.read_row_sums().astype(np.float64).T
        if not (is_finite := np.isfinite(products)).all():
            raise RunError(f"the logit of row {rows[is_finite.argmin()].id!r} overflowed; use smaller values")
        energies = squares / len(head.weights)
        logits = (products + head.bias - self._problem.energy_scale * energies).tolist()
        scores = [self._score(logit) for logit in logits]
        ranked = sorted(range(len(rows)), key=lambda at: (-scores[at], isinstance(rows[at].id, str), rows[at].id))
        ranks = {at: rank for rank, at in enumerate(ranked, start=1)}
        for at in wanted:
            yield ScoredRow(rows[at].id, 0, ranks[at], scores[at], logits[at], float(energies[at]), rows[at].metadata)

    def _score(self, logit: float) -> float:
        if self._problem.activation == "linear":
            return logit * self._head.scale
        sigmoid = math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))  # neither exp can overflow
        return min(1.0, max(0.0, sigmoid * self._head.scale))

    def quality(self, results: Iterable[Row]) -> dict[str, Any]:
        rows = [line for line in results if isinstance(line, ScoredRow)]
        return {"energy": fmean(row.energy for row in rows), "mean_row_score": fmean(row.score for row in rows)}
