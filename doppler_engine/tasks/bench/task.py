"""Timed rounds of generation."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from doppler_engine.config.root import Config, decided
from doppler_engine.engine.request import Prompt, Request
from doppler_engine.engine.results import Result
from doppler_engine.engine.sizing import Workload
from doppler_engine.engine.stats import StepStats, acceptance
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.tasks.bench.config import BenchConfig
from doppler_engine.tasks.metrics import SPEEDS, measured, work_metrics
from doppler_engine.tasks.task import FinishedRun, InferenceTask, RunContext

_SHOWN = (
    *SPEEDS,
    ("decode_gb_per_second", "decode reads {:,.1f} GB/s", 1),
    ("peak_device_bytes", "GPU buffers {:,.0f} MiB", 2**-20),
    ("peak_host_bytes", "peak host memory {:,.0f} MiB", 2**-20),
)


def random_requests(model: ResolvedModel, round_number: int, count: int, tokens: int) -> list[Request]:
    seed, adaptation = model.config.seed, model.adapters.choose(None)
    interventions = model.interventions.choose(None)
    words = np.random.PCG64([seed, round_number]).random_raw((count, tokens))
    return [
        Request(
            Prompt(number, ids, adaptation, model.tokenizer.decode(ids), interventions=interventions),
            0,
            model.sampling,
            seed,
        )
        for number, ids in enumerate((words % np.uint64(model.spec.vocabulary)).tolist(), round_number * count)
    ]


class BenchTask(InferenceTask[BenchConfig]):
    row = Result
    reuses_cache = False

    def __init__(self, config: Config[BenchConfig], context: RunContext) -> None:
        super().__init__(config, context)
        self._rounds: list[StepStats] = []
        self.sample_count = config.task.sequences * config.task.repeats
        self.workload = Workload(together=config.task.sequences)
        self.workload.groups[config.task.prompt_tokens, decided(self.model.sampling.max_tokens), 1] = (
            config.task.sequences
        )

    def run(self, wanted: range, folder: Path | None) -> Iterator[Result]:
        # A timing needs the whole batch, whichever results are wanted.
        return (result for index, result in enumerate(self._timed_rounds()) if index in wanted)

    def _timed_rounds(self) -> Iterator[Result]:
        # Every round has prompts of its own, so the prefix cache saves none of the work.
        task = self.config.task
        warmup_rounds, warm_at = count(task.repeats), time.perf_counter() + task.warmup_seconds
        while time.perf_counter() < warm_at:
            self._round(next(warmup_rounds))
        self.core.observer.expert_load.reset()
        for repeat in range(task.repeats):
            self.core.stats = StepStats()
            self._rounds.append(self.core.stats)
            yield from self._round(repeat)

    def _round(self, number: int) -> list[Result]:
        task = self.config.task
        return list(self.core.results(random_requests(self.model, number, task.sequences, task.prompt_tokens)))

    def metrics(self, rows: Iterable[Result]) -> dict[str, Any]:
        counts, speeds = [stats.counts() for stats in self._rounds], [self.core.speeds(each) for each in self._rounds]
        totals = {name: sum(repeat[name] for repeat in counts) for name in counts[0]}
        timed = {name: [value for repeat in speeds if (value := repeat[name]) is not None] for name in speeds[0]}
        medians = {name: median(values) if values else None for name, values in timed.items()}
        return work_metrics([self.core]) | totals | acceptance(totals) | medians | {"repeats": speeds}

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        return measured(run.metrics, _SHOWN), []
