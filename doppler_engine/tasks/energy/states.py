"""The problems that relax one state: L2 relaxation towards a target, and the Quintel board solver."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from doppler_engine.config.root import Config
from doppler_engine.engine.results import Row
from doppler_engine.storage import write_bytes
from doppler_engine.tasks.energy import SYMMETRIES
from doppler_engine.tasks.energy.config import EnergyConfig, QuintelConfig, RandomValuesConfig, Values
from doppler_engine.tasks.energy.relaxation import L2, STORED_AS, Flag, Quintel, RelaxationSpec, State, Terms
from doppler_engine.tasks.energy.report import STATE_FILE, RelaxedBoard, RelaxedState
from doppler_engine.tasks.energy.task import EnergyTask, Trajectory
from doppler_engine.tasks.task import RunContext

Doubles = NDArray[np.float64]

# The first draw of each. A target is half the stream's period away, so it does not depend on the initial state.
INITIAL_DRAWS, TARGET_DRAWS = 0, 2**31
_INCREMENT = 0x6D2B79F5
_LEAST_DRAW = 1e-6  # under the logarithm


def mulberry32(seed: int, first: int, count: int) -> Doubles:
    """Draws in [0, 1). The generator's state only counts, so all are computed at once."""
    start = (seed % 2**32 or _INCREMENT) + (first + 1) * _INCREMENT
    bits = np.arange(count, dtype=np.uint32) * np.uint32(_INCREMENT) + np.uint32(start % 2**32)
    bits = (bits ^ (bits >> 15)) * (bits | 1)
    bits ^= bits + (bits ^ (bits >> 7)) * (bits | 61)
    return np.asarray((bits ^ (bits >> 14)) / 2**32, np.float64)


def values_of(values: Values, cells: int, seed: int, first_draw: int) -> Doubles:
    """The values of a state or a target, in row-major order."""
    if not isinstance(values, RandomValuesConfig):
        return np.zeros(cells) if values == "zeros" else np.array(values, np.float64)
    if values.distribution == "uniform":
        return (2 * mulberry32(seed, first_draw, cells) - 1) * values.scale
    radius, angle = mulberry32(seed, first_draw, 2 * cells).reshape(cells, 2).T
    return np.asarray(values.scale * np.sqrt(-2 * np.log(radius.clip(min=_LEAST_DRAW))) * np.cos(2 * np.pi * angle))


MOST_LISTED_CELLS = 1024


class SingleStateTask(EnergyTask):
    sample_count = 1
    outputs = (STATE_FILE,)
    shape: tuple[int, ...]

    def run(self, wanted: range, folder: Path | None) -> Iterator[Row]:
        if not wanted:
            return
        trajectory = self.relax()
        state = self.relaxation.read_state().reshape(self.shape)
        gradient = self.relaxation.read_gradient().reshape(self.shape)
        content = save({"state": state, "gradient": gradient, **self.further_tensors(state)})
        if folder:
            write_bytes(folder / STATE_FILE, content)
        fields = {
            "id": 0,
            "sample": 0,
            "shape": list(self.shape),
            "steps": trajectory.history[-1]["step"],
            "stop_reason": trajectory.stop.name.lower(),
            "energy": trajectory.history[-1]["energy"],
            "history": trajectory.history,
            "state": state.ravel().tolist() if state.size <= MOST_LISTED_CELLS else None,
            "state_summary": _summary(state),
            "state_sha256": hashlib.sha256(content).hexdigest(),
        }
        yield self.line(fields, state, trajectory)

    @abstractmethod
    def further_tensors(self, state: State) -> dict[str, NDArray[Any]]:
        """What the state file holds beside the state and its gradient."""

    def line(self, fields: dict[str, Any], state: State, trajectory: Trajectory) -> RelaxedState:
        """The run's one row. A subclass may add to `fields`."""
        return RelaxedState(**fields)

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        [line] = rows
        return {"energy": line.energy, "relaxation_steps": line.steps, "stop_reason": line.stop_reason}


def _summary(state: State) -> dict[str, float]:
    wide = state.astype(np.float64)
    return {"min": float(wide.min()), "max": float(wide.max()), "mean": float(wide.mean()), "std": float(wide.std())}


class RelaxToTarget(SingleStateTask):
    def __init__(self, config: Config[EnergyConfig], context: RunContext) -> None:
        super().__init__(config, context)
        problem = config.task.problem
        assert problem.name == "l2"
        self.shape = problem.shape
        cells, dtype, seed = math.prod(problem.shape), config.task.dtype, config.seed
        self.initial = values_of(problem.initial, cells, seed, INITIAL_DRAWS).astype(STORED_AS[dtype])
        self._target = values_of(problem.target, cells, seed, TARGET_DRAWS).astype(STORED_AS[dtype])
        self.spec = RelaxationSpec(L2(cells, self._target, problem.scale), dtype, problem.optimizer, None, problem.loop)

    def further_tensors(self, state: State) -> dict[str, NDArray[Any]]:
        return {"target": self._target.reshape(self.shape)}


Board = NDArray[np.uint8]

_FILLED_FROM = 0.5


class SolveBoard(SingleStateTask):
    def __init__(self, config: Config[EnergyConfig], context: RunContext) -> None:
        super().__init__(config, context)
        problem = config.task.problem
        assert problem.name == "quintel"
        cells, dtype = problem.size**2, config.task.dtype
        if problem.count and problem.count.target == "auto":
            target = context.decisions.note("task.problem.count.target", cells // 2, "half of the board's cells")
            problem = replace(problem, count=replace(problem.count, target=target))
        self.config = replace(self.config, task=replace(config.task, problem=problem))
        self.shape = (problem.size, problem.size)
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

    @classmethod
    def quality(cls, rows: Iterable[Any]) -> dict[str, Any]:
        [line] = rows
        return super().quality([line]) | ({"rules_satisfied": fmean(line.rules.values())} if line.rules else {})


def energy_of(problem: QuintelConfig) -> Quintel:
    """The board's energy. The problem's count target must no longer be `auto`."""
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
    """For each rule that is on, whether the board satisfies it."""
    middle = energy.size // 2
    holds = {
        "mirror_x": np.array_equal(board, board[:, ::-1]),
        "mirror_y": np.array_equal(board, board[::-1]),
        "diagonal": np.array_equal(board, board.T),
        "count": board.sum() == energy.count_target,
        "center": board[middle, middle] == (energy.center_target >= _FILLED_FROM),
    }
    return {rule: bool(held) for rule, held in holds.items() if Flag[rule.upper()] in energy.flags}
