"""The task for each problem."""

from doppler_engine.config.root import EnergyRoot
from doppler_engine.loading.devices import Decisions, resolve_device
from doppler_engine.loading.model_cache import Residence
from doppler_engine.tasks.energy.l2 import RelaxToTarget
from doppler_engine.tasks.energy.quintel import SolveBoard
from doppler_engine.tasks.energy.row_head import ScoreRows
from doppler_engine.tasks.task import Task


def energy_task(config: EnergyRoot, residence: Residence) -> Task:
    decisions, problem = Decisions(), config.task.problem
    config = resolve_device(config, decisions, residence.worker)
    match problem.name:
        case "quintel":
            return SolveBoard(config, problem, decisions)
        case "l2":
            return RelaxToTarget(config, problem, decisions)
        case "row_head":
            return ScoreRows(config, problem, decisions)
