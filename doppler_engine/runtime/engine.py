"""The public face of a loaded model."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Self

from doppler_engine.config.views import CompletionTask, Config
from doppler_engine.errors import InputError, RunError, refuse
from doppler_engine.runtime.completions import completion_maker
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.prompts import Prompt, prepare_prompt
from doppler_engine.runtime.records import PROMPT_RECORD, Record, located
from doppler_engine.runtime.residence import Residence
from doppler_engine.runtime.results import Result, StructuredResult
from doppler_engine.runtime.sample import Completion
from doppler_engine.runtime.setup import prepare


class Engine:
    """A model loaded as a config describes it. Use it from one thread, and close it to free its memory.

    A prompt is a text, or a record as in a .jsonl prompts file. `task.prompts`, `task.shard` and `output` are for runs.
    """

    def __init__(self, config: Config) -> None:
        with ExitStack() as resources:
            residence = resources.enter_context(closing(Residence()))
            setup = prepare(config, residence)
            if not isinstance(task := setup.config.task, CompletionTask):
                raise refuse("task", f"an Engine needs task=generate or structured; run task={task.name} with run()")
            if config.diagnostics.probes or config.diagnostics.trace:
                raise refuse("diagnostics", "probes and traces are saved in a run folder; use run()")
            self._task = task
            self._completion = completion_maker(setup)
            self._model = LoadedModel(setup, residence)
            self._resources = resources.pop_all()

    @property
    def config(self) -> Config:
        """The config, with each `auto` of the model and device replaced by what was chosen."""
        return self._model.setup.config

    def generate(self, prompts: Iterable[str | Record]) -> list[Result]:
        """`task.samples` results for each prompt, in order."""
        if isinstance(prompts, str | Mapping):
            raise InputError("generate() takes a list of prompts; put a single one in brackets")
        prepared = [self._prepare(prompt, index) for index, prompt in enumerate(prompts)]
        samples = (self._completion(prompt, index) for prompt in prepared for index in range(self._task.samples))
        return [event for event in self._model.batcher.run(samples) if isinstance(event, Result)]

    def stream(self, prompt: str | Record) -> Iterator[str]:
        """The text of the prompt's first sample, piece by piece. Dropping the iterator stops the generation.

        A structured output that turns out not to be valid ends in a RunError.
        """
        return self._pieces(self._completion(self._prepare(prompt, 0), 0))

    def _pieces(self, sample: Completion) -> Iterator[str]:
        yield from (event for event in self._model.batcher.run([sample]) if isinstance(event, str))
        if isinstance(sample.result, StructuredResult) and not sample.result.valid:
            raise RunError(f"the output is not valid: {sample.result.error}")

    def _prepare(self, prompt: str | Record, index: int) -> Prompt:
        with located(f"prompt {index}"):
            return prepare_prompt(self._model.setup, self._task, PROMPT_RECORD.checked(prompt), index)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
