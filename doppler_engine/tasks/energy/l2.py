"""L2 relaxation: a state moves towards a target."""

import math
from typing import Any

from numpy.typing import NDArray

from doppler_engine.config.root import EnergyRoot
from doppler_engine.loading.devices import Decisions
from doppler_engine.tasks.energy.config import L2Config
from doppler_engine.tasks.energy.relaxation import L2, STORED_AS, RelaxationSpec, State
from doppler_engine.tasks.energy.relaxing import Trajectory
from doppler_engine.tasks.energy.results import RelaxedState
from doppler_engine.tasks.energy.single_state import SingleStateTask
from doppler_engine.tasks.energy.values import INITIAL_DRAWS, TARGET_DRAWS, values_of


class RelaxToTarget(SingleStateTask):
    def __init__(self, config: EnergyRoot, problem: L2Config, decisions: Decisions) -> None:
        self.config, self.decisions, self.shape = config, decisions, problem.shape
        cells, dtype, seed = math.prod(problem.shape), config.task.dtype, config.seed
        self.initial = values_of(problem.initial, cells, seed, INITIAL_DRAWS).astype(STORED_AS[dtype])
        self._target = values_of(problem.target, cells, seed, TARGET_DRAWS).astype(STORED_AS[dtype])
        self.spec = RelaxationSpec(L2(cells, self._target, problem.scale), dtype, problem.optimizer, None, problem.loop)

    def further_tensors(self, state: State) -> dict[str, NDArray[Any]]:
        return {"target": self._target.reshape(self.shape)}

    def line(self, fields: dict[str, Any], state: State, trajectory: Trajectory) -> RelaxedState:
        return RelaxedState(**fields)
