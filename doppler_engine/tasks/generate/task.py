"""task=generate, and task=structured, whose completions are constrained."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from doppler_engine.backends.sampler import noise_key
from doppler_engine.config.sections import GenerateConfig, StructuredConfig, decided
from doppler_engine.engine.completions import completion_maker
from doppler_engine.engine.prompts import Prompt, prepare_prompt
from doppler_engine.engine.records import located
from doppler_engine.engine.results import Result
from doppler_engine.loading.resolve import Setup
from doppler_engine.tasks.data import RecordSource
from doppler_engine.tasks.inference import InferenceTask

log = logging.getLogger(__name__)


class Generate(InferenceTask):
    def __init__(self, setup: Setup, settings: GenerateConfig | StructuredConfig) -> None:
        super().__init__(setup)
        self._settings = settings
        self._source = RecordSource(settings)
        self._completion = completion_maker(setup)
        self.input_files = self._source.files
        if settings.name == "structured" and isinstance(settings.schema, str):
            self.input_files += (Path(settings.schema),)
        keys = np.sort(np.fromiter(map(_repeat_key, self._prompts()), np.uint64))  # 8 bytes a prompt
        self.sample_count = len(keys) * settings.samples
        if (repeats := np.count_nonzero(keys[1:] == keys[:-1])) and decided(setup.sampling.temperature) > 0:
            log.warning(
                "%d of the prompts repeat an earlier one and will get the same samples; "
                "for different ones, use task.samples or give each record its own `stream`",
                repeats,
            )

    def _prompts(self) -> Iterator[Prompt]:
        for origin, number, record in self._source:
            with located(origin):
                prompt = prepare_prompt(self.setup, self._settings, record, number)
            yield prompt

    def run(self, wanted: range, folder: Path | None) -> Iterator[str | Result]:
        samples = ((prompt, index) for prompt in self._prompts() for index in range(self._settings.samples))
        return self.model.batcher.run(
            self._completion(*sample) for sample in islice(samples, wanted.start, wanted.stop)
        )


def _repeat_key(prompt: Prompt) -> int:
    """Equal for prompts that get the same samples: those with the same noise and adapters."""
    low, high = noise_key(0, prompt.token_ids, prompt.stream, 0)
    return (high << 32 | low) ^ int.from_bytes(prompt.adaptation.digest[:8] if prompt.adaptation else b"")
