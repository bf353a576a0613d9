"""Completing each prompt, freely or under a constraint."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from doppler_engine.config.root import Config, shared_fields
from doppler_engine.engine.api import constraint_for
from doppler_engine.engine.outputs import RequestOutput
from doppler_engine.engine.records import located
from doppler_engine.engine.request import (
    Prompt,
    PromptOptions,
    Request,
    count_and_warn_of_repeats,
    prepare_prompt,
    refuse_tools_with_form,
)
from doppler_engine.engine.results import Result, Row
from doppler_engine.errors import refuse
from doppler_engine.tasks.data.records import prompt_source
from doppler_engine.tasks.task import InferenceTask, RunContext


class GenerateTask(InferenceTask[Any]):
    row: ClassVar[type[Row]] = Result
    shows_text = True

    def __init__(self, config: Config[Any], context: RunContext) -> None:
        super().__init__(config, context)
        self._source = prompt_source(config.task)
        self._constraint = constraint_for(self.model)
        self.inputs = self._source.files
        self._options = options = shared_fields(PromptOptions, self.config.task)
        if options.chat_variables and not any(options.templates(record) for *_, record in self._source):
            problem = "have no effect, as no prompt goes through the chat template; give text with task.chat=true"
            raise refuse("task.chat_variables", problem)
        prompts = self.expecting(self._prompts(), config.task.samples)
        self.sample_count = count_and_warn_of_repeats(prompts, self.model.sampling) * config.task.samples

    def _prompts(self) -> Iterator[Prompt]:
        for origin, number, record in self._source:
            with located(origin):
                refuse_tools_with_form(record, self._constraint)
                prompt = prepare_prompt(self.model, self._options, record, number)
            yield prompt

    def run(self, wanted: range, folder: Path | None) -> Iterator[Any]:
        requests = (
            Request(prompt, sample, self.model.sampling, self.config.seed, self._constraint)
            for prompt in self._prompts()
            for sample in range(self.config.task.samples)
        )
        events = self.core.run(islice(requests, wanted.start, wanted.stop))
        return (event.result if isinstance(event, RequestOutput) else event for event in events)
