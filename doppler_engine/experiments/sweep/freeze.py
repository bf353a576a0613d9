"""Fixing what could change while a sweep waits or runs: the date, and the commit of each model and adapter."""

from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any

from doppler_engine.artifacts.adapters.sources import pinned_source
from doppler_engine.artifacts.sources import is_hub_id, locate
from doppler_engine.config import sections
from doppler_engine.config.root import Config
from doppler_engine.config.sweep_space import Point
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import InputError
from doppler_engine.experiments.sweep.record import Job


class Freezer:
    """The device is left to the worker, which may be on another machine."""

    def __init__(self, date: str) -> None:
        self._date = date
        self._commit, self._source = cache(_commit), cache(_source)

    def job(self, number: int, values: Point, config: Config[Any]) -> Job:
        if getattr(config.task, "chat_date", None) == "auto":
            config = replace(config, task=replace(config.task, chat_date=self._date))
        frozen = replace(self._pinned(config), output=sections.OutputConfig("auto"))
        return Job(number, values, to_tree(frozen), frozen)

    def _pinned(self, node: Any) -> Any:
        """With the commit of each model and adapter, wherever in the config it stands."""
        if isinstance(node, sections.ModelConfig | sections.DraftModelConfig):
            return replace(node, revision=self._commit(node.source, node.revision))
        if isinstance(node, sections.AdapterConfig):
            return replace(node, source=self._source(node.source))
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{name: self._pinned(child) for name, child in vars(node).items()})
        return tuple(map(self._pinned, node)) if isinstance(node, tuple) else node


def _commit(source: str, revision: str | None) -> str | None:
    with suppress(InputError):  # the job fails with this error, and the others go on
        if is_hub_id(source):
            return locate(sections.ModelConfig(source, revision, None, False, None, None, "short", ()))[0].commit
    return revision


def _source(source: str) -> str:
    with suppress(InputError):
        return pinned_source(source)
    return source
