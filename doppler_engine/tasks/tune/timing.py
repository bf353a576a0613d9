"""How long each part of a step takes, read from the trace."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, product
from statistics import median
from typing import Literal, NamedTuple

from doppler_engine.backends.capacity import TokenClass
from doppler_engine.backends.interface import Timing
from doppler_engine.config.rules import MatrixFacts
from doppler_engine.engine.core import EngineCore
from doppler_engine.engine.probes.observer import TracedStep
from doppler_engine.engine.request import Request
from doppler_engine.tasks.bench.task import random_requests
from doppler_engine.tasks.tune.config import TuneConfig

Part = MatrixFacts | Literal["attention", "step"]
# In a prompt's step, the head runs on the kernel for generated tokens, and says nothing about tiles.
_PRODUCT_KERNELS = {"prompt": "tiled_matmul", "generated": "row_matmul"}


class Measured(NamedTuple):
    token_class: TokenClass
    part: Part
    tokens: int

    def __str__(self) -> str:
        part = self.part
        name = f"{part.outputs} x {part.inputs}, {part.bits} bits" if isinstance(part, MatrixFacts) else part
        return f"{name}, {self.tokens} {self.token_class} tokens"


Times = dict[Measured, float]  # in microseconds


def measure(core: EngineCore, task: TuneConfig, token_classes: Iterable[TokenClass]) -> Times:
    """Without a trace, there are only whole steps, on the host's clock."""
    warm_at, rounds = time.perf_counter() + task.warmup_seconds, count(1)
    while time.perf_counter() < warm_at:
        _run(core, random_requests(core.model, next(rounds), 1, max(task.prompt_tokens)), "prompt")
    # One prompt for all that decode, so that a prefix cache spares the prefills.
    shared, samples = random_requests(core.model, 0, 1, task.context), defaultdict(list)
    for token_class in token_classes:
        for size, _ in product(task.prompt_tokens if token_class == "prompt" else task.sequences, range(task.repeats)):
            requests = random_requests(core.model, next(rounds), 1, size) if token_class == "prompt" else shared * size
            seconds, steps = _run(core, requests, token_class)
            if not core.capacity.traced:
                samples[Measured(token_class, "step", size)].append(seconds * 1e6)
            for step in steps:
                sums = Counter[Part]()
                for timing in step.timings:
                    sums.update(dict.fromkeys(_parts(timing, token_class), timing.end - timing.start))
                for part, nanoseconds in sums.items():
                    samples[Measured(token_class, part, step.tokens)].append(nanoseconds / 1000)
    return {measured: median(times) for measured, times in samples.items()}


def _parts(timing: Timing, token_class: TokenClass) -> Iterator[Part]:
    yield "step"
    if timing.matrix and timing.variant.startswith(_PRODUCT_KERNELS[token_class]):
        yield timing.matrix
    elif "attention" in timing.variant:
        yield "attention"


def _run(core: EngineCore, requests: list[Request], token_class: TokenClass) -> tuple[float, list[TracedStep]]:
    if token_class == "prompt":
        requests = [replace(request, sampling=replace(core.model.sampling, max_tokens=1)) for request in requests]
    list(core.results(requests))
    steps = [step for step in core.observer.trace if step.token_class == token_class]
    seconds = core.stats.seconds[token_class]
    core.start_over()
    return seconds, steps
