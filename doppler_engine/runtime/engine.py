"""The public face of a loaded model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Self

from doppler_engine.config.views import Config
from doppler_engine.errors import InputError, refuse
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.prompts import Record, prepare_prompt
from doppler_engine.runtime.results import Result
from doppler_engine.runtime.setup import prepare


class Engine:
    """A model loaded as a config describes it. Use it from one thread, and close it to free its memory.

    A prompt is a text, or a record as in a .jsonl prompts file. `task.prompts` and `output` play no part here.
    """

    def __init__(self, config: Config) -> None:
        setup = prepare(config)
        if setup.config.task.name != "generate":
            raise refuse("task", f"an Engine needs task=generate; run task={setup.config.task.name} with run()")
        self._samples = setup.config.task.samples
        self._model = LoadedModel(setup)

    @property
    def config(self) -> Config:
        """The config, with each `auto` of the model and device replaced by what was chosen."""
        return self._model.setup.config

    def generate(self, prompts: Iterable[str | Record]) -> list[Result]:
        """`task.samples` results for each prompt, in order."""
        if isinstance(prompts, str | Mapping):
            raise InputError("generate() takes a list of prompts; put a single one in brackets")
        prepared = [
            prepare_prompt(self._model.setup, prompt, index, f"prompt {index}") for index, prompt in enumerate(prompts)
        ]
        return [event for event in self._model.complete(prepared, self._samples) if isinstance(event, Result)]

    def stream(self, prompt: str | Record) -> Iterator[str]:
        """The text of the prompt's first sample, piece by piece. Dropping the iterator stops the generation."""
        prepared = prepare_prompt(self._model.setup, prompt, 0, "the prompt")
        return (event for event in self._model.complete([prepared], 1) if isinstance(event, str))

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
