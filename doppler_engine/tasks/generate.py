"""task=generate"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from doppler_engine.backends.sampler import noise_key
from doppler_engine.config.views import GenerateTask
from doppler_engine.errors import InputError
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.prompts import Prompt, prepare_prompt
from doppler_engine.runtime.results import Result
from doppler_engine.runtime.setup import Setup
from doppler_engine.tasks.records import read_records
from doppler_engine.tasks.task import Task

log = logging.getLogger(__name__)


def task_records(task: GenerateTask) -> Iterator[tuple[str, Any]]:
    """Each record with where it stands."""
    if isinstance(task.prompts, str):
        return ((f"{task.prompts}, line {number}", record) for number, record in read_records(Path(task.prompts)))
    return ((f"task.prompts.{index}", text) for index, text in enumerate(task.prompts))


class Generate(Task):
    def __init__(self, setup: Setup, settings: GenerateTask) -> None:
        self._setup = setup
        self._settings = settings
        self.input_files = (Path(settings.prompts),) if isinstance(settings.prompts, str) else ()
        self.sample_count = self._check_prompts() * settings.samples

    def _prompts(self) -> Iterator[tuple[str, Prompt]]:
        # Read twice, to check and to run, so that a large file is never held in memory.
        for index, (origin, record) in enumerate(task_records(self._settings)):
            yield origin, prepare_prompt(self._setup, record, index, origin)

    def _check_prompts(self) -> int:
        ids: set[str | int] = set()
        noises: set[tuple[int, int]] = set()
        for origin, prompt in self._prompts():
            if prompt.id in ids:
                raise InputError(f"{origin}: an earlier record has the id {prompt.id!r} too")
            ids.add(prompt.id)
            noises.add(noise_key(0, prompt.token_ids, prompt.stream, 0))
        if not ids:
            raise InputError(f"{self._settings.prompts} holds no prompts")
        if len(noises) < len(ids) and self._setup.config.sampling.temperature > 0:
            log.warning(
                "%d of the prompts repeat an earlier one and will get the same samples; "
                "for different ones, use task.samples or give each record its own `stream`",
                len(ids) - len(noises),
            )
        return len(ids)

    def run(self, model: LoadedModel) -> Iterator[str | Result]:
        return model.complete((prompt for _, prompt in self._prompts()), self._settings.samples)

    def metrics(self, model: LoadedModel) -> dict[str, Any]:
        meter = model.batcher.meter
        return {**meter.counts(), **meter.speeds(model.plan.memory, self._setup.capacity)}
