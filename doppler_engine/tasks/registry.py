"""The task of each name, and the kinds of line that tasks write. A run imports only its own task."""

from doppler_engine.config.root import Config, EnergyRoot, TrainRoot
from doppler_engine.config.sections import CompletionConfig
from doppler_engine.engine.results import Result, Row, Score, StructuredResult, TrainingStep, Trial
from doppler_engine.errors import refuse
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import prepare
from doppler_engine.tasks.bench.task import Bench
from doppler_engine.tasks.energy.results import ENERGY_OUTCOMES
from doppler_engine.tasks.evolve.results import Individual
from doppler_engine.tasks.generate.task import Generate
from doppler_engine.tasks.network.results import NetworkResult, NetworkScore
from doppler_engine.tasks.score.task import ScoreTexts
from doppler_engine.tasks.task import Task

OUTCOMES: tuple[type[Row], ...] = (Result, StructuredResult, Score, TrainingStep, Trial, *ENERGY_OUTCOMES)
OUTCOMES += (NetworkResult, NetworkScore, Individual)


def make_task(config: Config, residence: Residence) -> Task:
    if config.task.name not in ("network", "evolve"):
        residence.guests(0)
    if isinstance(config, TrainRoot):
        from doppler_engine.tasks.train.task import Train

        return Train(config, residence)
    if isinstance(config, EnergyRoot):
        from doppler_engine.tasks.energy.problems import energy_task

        return energy_task(config, residence)
    if config.hot_swap:
        raise refuse("hot_swap", "is for an Engine or a server; a run lists what it uses in `adapters`")
    if config.server:
        raise refuse("server", "is for `doppler serve`; remove it, or add the override '~server'")
    if config.task.name == "network":
        from doppler_engine.tasks.network.task import RunNetwork

        return RunNetwork(config, config.task, residence)
    if config.task.name == "evolve":
        from doppler_engine.tasks.evolve.task import Evolve

        return Evolve(config, config.task, residence)
    setup = prepare(config, residence)
    settings = setup.config.task
    if isinstance(settings, CompletionConfig):
        return Generate(setup, settings)
    if settings.name == "tune":
        from doppler_engine.tasks.tune.task import Tune

        return Tune(setup, settings)
    assert settings.name in ("score", "bench")
    return ScoreTexts(setup, settings) if settings.name == "score" else Bench(setup, settings)
