"""task=bench: the same path as generation, text included, on seeded random prompts."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from doppler_engine.config.sections import BenchConfig
from doppler_engine.engine.prompts import Prompt
from doppler_engine.engine.results import Result, Row
from doppler_engine.engine.sample import Completion
from doppler_engine.engine.stats import StepStats
from doppler_engine.loading.resolve import Setup
from doppler_engine.tasks.inference import InferenceTask


def random_prompts(setup: Setup, round_number: int, count: int, tokens: int) -> list[Prompt]:
    words = np.random.PCG64([setup.config.seed, round_number]).random_raw((count, tokens))
    return [
        Prompt(
            round_number * count + index,
            setup.tokenizer.decode(token_ids),
            token_ids,
            stream=0,
            expected=None,
            metadata=None,
            adaptation=setup.adapters.choose(None),
        )
        for index, token_ids in enumerate((words % np.uint64(setup.spec.vocabulary)).tolist())
    ]


class Bench(InferenceTask):
    def __init__(self, setup: Setup, settings: BenchConfig) -> None:
        super().__init__(setup)
        self._settings = settings
        self._meters: list[StepStats] = []
        self.sample_count = settings.sequences * settings.repeats

    def run(self, wanted: range, folder: Path | None) -> Iterator[Result]:
        # A timing needs the whole batch, whichever results are wanted.
        return (result for index, result in enumerate(self._timed_rounds()) if index in wanted)

    def _timed_rounds(self) -> Iterator[Result]:
        # Every round has prompts of its own, so the prefix cache saves none of the work.
        warmup_rounds = count(self._settings.repeats)
        warm_at = time.perf_counter() + self._settings.warmup_seconds
        while time.perf_counter() < warm_at:
            self._round(next(warmup_rounds))
        self.model.observer.expert_load.reset()
        for repeat in range(self._settings.repeats):
            self.model.batcher.meter = StepStats()
            self._meters.append(self.model.batcher.meter)
            yield from self._round(repeat)

    def _round(self, number: int) -> list[Result]:
        setup, sequences = self.setup, self._settings.sequences
        prompts = random_prompts(setup, number, sequences, self._settings.prompt_tokens)
        return [
            event
            for event in self.model.batcher.run(Completion(setup, prompt, 0) for prompt in prompts)
            if isinstance(event, Result)
        ]

    def quality(self, results: Iterable[Row]) -> dict[str, Any]:
        return {}

    def work_done(self) -> dict[str, Any]:
        counts = [meter.counts() for meter in self._meters]
        speeds = [self.model.speeds(meter) for meter in self._meters]
        measured = {name: [value for repeat in speeds if (value := repeat[name]) is not None] for name in speeds[0]}
        return {
            **{name: sum(repeat[name] for repeat in counts) for name in counts[0]},
            **{name: median(values) if values else None for name, values in measured.items()},
            "repeats": speeds,
        }
