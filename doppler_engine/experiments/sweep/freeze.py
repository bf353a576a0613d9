"""Deciding, once for a whole sweep, the `auto` values that could change before its last job runs."""

from contextlib import suppress
from dataclasses import replace

from doppler_engine.artifacts.sources import is_hub_id, locate
from doppler_engine.config.views import CompletionTask, Config, Model, Output
from doppler_engine.errors import InputError
from doppler_engine.runtime.draft_setup import draft_model


class Freezer:
    """The device is left to the worker, which may be on another machine."""

    def __init__(self, date: str) -> None:
        self._date = date
        self._commits: dict[tuple[str, str | None], str | None] = {}

    def frozen(self, config: Config) -> Config:
        task, model = config.task, config.model
        if isinstance(task, CompletionTask) and task.chat_date == "auto":
            task = replace(task, chat_date=self._date)
        speculative = config.speculative
        if speculative and speculative.name == "draft":
            draft = replace(speculative.draft, revision=self._commit(draft_model(config, speculative)))
            speculative = replace(speculative, draft=draft)
        model = replace(model, revision=self._commit(model))
        return replace(config, task=task, model=model, speculative=speculative, output=Output("auto"))

    def _commit(self, model: Model) -> str | None:
        key = model.source, model.revision
        if is_hub_id(model.source) and key not in self._commits:
            self._commits[key] = model.revision
            with suppress(InputError):  # the job fails with this error, and the others go on
                self._commits[key] = locate(model)[0].commit
        return self._commits.get(key, model.revision)
