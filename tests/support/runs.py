"""Runs and tasks, below the public API."""

from contextlib import closing, contextmanager

from doppler_engine.experiments.run import get_ready, run_anew
from doppler_engine.experiments.store import StoredRun
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.tasks.task import RunContext, task_class


def run_watched(config, watcher):
    with closing(ModelCache()) as models:
        return run_anew(config, watcher, models)


def checked(config):
    """Its task, short of the weights."""
    return task_class(config).create(config, RunContext(ModelCache(), Decisions(), StoredRun))


@contextmanager
def loaded(config):
    with closing(ModelCache()) as models:
        yield get_ready(models, config).task
