"""Deciding, once for a whole sweep, the `auto` values that could change before its last job runs."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from doppler_engine.artifacts.adapters.sources import pinned_source
from doppler_engine.artifacts.sources import is_hub_id, locate
from doppler_engine.config.root import Config, InferenceConfig, TrainRoot
from doppler_engine.config.sections import AdapterConfig, ModelConfig, OutputConfig
from doppler_engine.errors import InputError
from doppler_engine.loading.resolve import draft_model
from doppler_engine.tasks.network.config import ExpertConfig, ExpertsConfig


class Freezer:
    """The device is left to the worker, which may be on another machine."""

    def __init__(self, date: str) -> None:
        self._date = date
        self._commits: dict[tuple[str, str | None], str | None] = {}
        self._sources: dict[str, str] = {}

    def frozen(self, config: Config) -> Config:
        frozen: dict[str, Any] = {"output": OutputConfig("auto")}
        task: Any = config.task
        if getattr(task, "chat_date", None) == "auto":
            task = replace(task, chat_date=self._date)
        if isinstance(task, ExpertsConfig):
            task = replace(task, experts=tuple(map(self._expert, task.experts)))
        if isinstance(config, InferenceConfig | TrainRoot):
            frozen["model"] = self._model(config.model)
        if isinstance(config, InferenceConfig):
            frozen["adapters"] = self._adapters(config.adapters)
            if (speculative := config.speculative) and speculative.name == "draft":
                draft = replace(speculative.draft, revision=self._commit(draft_model(config, speculative)))
                frozen["speculative"] = replace(speculative, draft=draft)
        return replace(config, task=task, **frozen)

    def _expert(self, expert: ExpertConfig) -> ExpertConfig:
        return replace(
            expert, model=expert.model and self._model(expert.model), adapters=self._adapters(expert.adapters)
        )

    def _model(self, model: ModelConfig) -> ModelConfig:
        return replace(model, revision=self._commit(model))

    def _adapters(self, uses: tuple[AdapterConfig, ...]) -> tuple[AdapterConfig, ...]:
        return tuple(replace(use, source=self._pinned(use.source)) for use in uses)

    def _pinned(self, source: str) -> str:
        if source not in self._sources:
            self._sources[source] = source
            with suppress(InputError):
                self._sources[source] = pinned_source(source)
        return self._sources[source]

    def _commit(self, model: ModelConfig) -> str | None:
        key = model.source, model.revision
        if is_hub_id(model.source) and key not in self._commits:
            self._commits[key] = model.revision
            with suppress(InputError):  # the job fails with this error, and the others go on
                self._commits[key] = locate(model)[0].commit
        return self._commits.get(key, model.revision)
