"""The part of a run's page that only its task has."""

from collections.abc import Callable
from typing import Any, NamedTuple

from doppler_engine.experiments.report.energy import energy
from doppler_engine.experiments.report.evolution import evolution
from doppler_engine.experiments.report.network import network
from doppler_engine.experiments.report.training import training
from doppler_engine.experiments.store import StoredRun


class Section(NamedTuple):
    title: str
    template: str
    content: Any


_SECTIONS: dict[str, tuple[str, str, Callable[[StoredRun], Any]]] = {
    "energy": ("Energy", "energy.html", energy),
    "train": ("Training", "training.html", training),
    "network": ("Network", "network.html", network),
    "evolve": ("Evolution", "evolution.html", evolution),
}


def task_section(run: StoredRun) -> Section | None:
    if run.config.task.name not in _SECTIONS:
        return None
    title, template, content = _SECTIONS[run.config.task.name]
    return Section(title, template, content(run))
