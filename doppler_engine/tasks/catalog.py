"""The task of each name, and the kinds of line that tasks write."""

from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.config.views import CompletionTask
from doppler_engine.errors import refuse
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.results import Outcome, Result, Score, StructuredResult, TrainingStep
from doppler_engine.runtime.setup import prepare
from doppler_engine.tasks.bench import Bench
from doppler_engine.tasks.evolve.results import Individual
from doppler_engine.tasks.evolve.task import Evolve
from doppler_engine.tasks.generate import Generate
from doppler_engine.tasks.network.results import NetworkResult, NetworkScore
from doppler_engine.tasks.network.task import RunNetwork
from doppler_engine.tasks.score import ScoreTexts
from doppler_engine.tasks.task import Task

OUTCOMES: tuple[type[Outcome], ...] = (Result, StructuredResult, Score, TrainingStep)
OUTCOMES += (NetworkResult, NetworkScore, Individual)


def make_task(config: Config, residence: Residence) -> Task:
    assert isinstance(config, InferenceConfig)
    if config.hot_swap:
        raise refuse("hot_swap", "is for an Engine or a server; a run lists what it uses in `adapters`")
    if config.task.name == "network":
        return RunNetwork(config, config.task, residence)
    if config.task.name == "evolve":
        return Evolve(config, config.task, residence)
    residence.guests(0)
    setup = prepare(config, residence)
    settings = setup.config.task
    if isinstance(settings, CompletionTask):
        return Generate(setup, settings)
    assert settings.name in ("score", "bench")
    return ScoreTexts(setup, settings) if settings.name == "score" else Bench(setup, settings)
