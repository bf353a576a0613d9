"""The task of each name, and the kinds of line that tasks write."""

from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.config.views import CompletionTask
from doppler_engine.errors import refuse
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.results import Outcome, Result, Score, StructuredResult, TrainingStep
from doppler_engine.runtime.setup import prepare
from doppler_engine.tasks.bench import Bench
from doppler_engine.tasks.generate import Generate
from doppler_engine.tasks.score import ScoreTexts
from doppler_engine.tasks.task import Task

OUTCOMES: tuple[type[Outcome], ...] = (Result, StructuredResult, Score, TrainingStep)


def make_task(config: Config, residence: Residence) -> Task:
    assert isinstance(config, InferenceConfig)
    if config.hot_swap:
        raise refuse("hot_swap", "is for an Engine or a server; a run lists what it uses in `adapters`")
    if config.server:
        raise refuse("server", "is for `doppler serve`; remove it, or add the override '~server'")
    setup = prepare(config, residence)
    settings = setup.config.task
    if isinstance(settings, CompletionTask):
        return Generate(setup, settings)
    return ScoreTexts(setup, settings) if settings.name == "score" else Bench(setup, settings)
