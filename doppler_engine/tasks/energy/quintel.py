"""Quintel: a square board relaxes towards zeros and ones that obey some rules."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.config.root import EnergyRoot
from doppler_engine.engine.results import Row
from doppler_engine.loading.devices import Decisions
from doppler_engine.tasks.energy.checks import SYMMETRIES
from doppler_engine.tasks.energy.config import QuintelConfig
from doppler_engine.tasks.energy.relaxation import STORED_AS, Flag, Quintel, RelaxationSpec, State, Terms
from doppler_engine.tasks.energy.relaxing import Trajectory
from doppler_engine.tasks.energy.results import RelaxedBoard
from doppler_engine.tasks.energy.single_state import MOST_LISTED_CELLS, SingleStateTask
from doppler_engine.tasks.energy.values import INITIAL_DRAWS, values_of

Board = NDArray[np.uint8]

_FILLED_FROM = 0.5


class SolveBoard(SingleStateTask):
    def __init__(self, config: EnergyRoot, problem: QuintelConfig, decisions: Decisions) -> None:
        cells, dtype = problem.size**2, config.task.dtype
        if problem.count and problem.count.target == "auto":
            target = decisions.note("task.problem.count.target", cells // 2, "half of the board's cells")
            problem = replace(problem, count=replace(problem.count, target=target))
        self.config = replace(config, task=replace(config.task, problem=problem))
        self.decisions, self.shape = decisions, (problem.size, problem.size)
        self._problem, self._energy = problem, energy_of(problem)
        self.spec = RelaxationSpec(self._energy, dtype, problem.optimizer, problem.clamp, problem.loop)
        values = values_of(problem.initial, cells, config.seed, INITIAL_DRAWS)
        # Outside [0, 1] the binarize term is negative, and the first energy could pass for converged.
        clamped = values.clip(problem.clamp.min, problem.clamp.max) if problem.clamp else values
        self.initial = clamped.astype(STORED_AS[dtype])

    def further_tensors(self, state: State) -> dict[str, NDArray[Any]]:
        return {"board": rounded(state)}

    def line(self, fields: dict[str, Any], state: State, trajectory: Trajectory) -> RelaxedBoard:
        board, components = rounded(state), zip(Terms._fields, trajectory.components.tolist(), strict=True)
        return RelaxedBoard(
            **fields,
            components={term: value if getattr(self._problem, term) else None for term, value in components},
            board=["".join(map(str, row)) for row in board.tolist()] if board.size <= MOST_LISTED_CELLS else None,
            filled_cells=int(board.sum()),
            rules=satisfied_rules(self._energy, board),
        )

    def quality(self, results: Iterable[Row]) -> dict[str, Any]:
        [line] = results
        assert isinstance(line, RelaxedBoard)
        return super().quality([line]) | ({"rules_satisfied": fmean(line.rules.values())} if line.rules else {})


def energy_of(problem: QuintelConfig) -> Quintel:
    """For a problem whose count target is decided."""
    terms = {term: getattr(problem, term) for term in Terms._fields}
    switches = terms | {rule: problem.symmetry and getattr(problem.symmetry, rule) for rule in SYMMETRIES}
    return Quintel(
        size=problem.size,
        flags=Flag(sum(flag for name, flag in Flag.__members__.items() if switches[name.lower()])),
        weights=Terms(*(term.weight if term else 0.0 for term in terms.values())),
        count_target=int(problem.count.target) if problem.count else 0,
        center_target=problem.center.target if problem.center else 0.0,
    )


def rounded(state: State) -> Board:
    return (state >= _FILLED_FROM).astype(np.uint8)


def satisfied_rules(energy: Quintel, board: Board) -> dict[str, bool]:
    """Of the rules that are on."""
    middle = energy.size // 2
    holds = {
        "mirror_x": np.array_equal(board, board[:, ::-1]),
        "mirror_y": np.array_equal(board, board[::-1]),
        "diagonal": np.array_equal(board, board.T),
        "count": board.sum() == energy.count_target,
        "center": board[middle, middle] == (energy.center_target >= _FILLED_FROM),
    }
    return {rule: bool(held) for rule, held in holds.items() if Flag[rule.upper()] in energy.flags}
