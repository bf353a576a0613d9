"""How long each part of a step takes, read from the trace."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Literal, NamedTuple

from doppler_engine.backends.capacity import TokenClass
from doppler_engine.backends.interface import Timing
from doppler_engine.config.rules import MatrixFacts
from doppler_engine.config.tune_views import TuneTask
from doppler_engine.runtime.diagnostics.observer import TracedStep
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.prompts import Prompt
from doppler_engine.runtime.sample import Completion
from doppler_engine.tasks.bench import random_prompts

Part = MatrixFacts | Literal["attention", "step"]
# In a prompt's step, the head runs on the kernel for generated tokens, and says nothing about tiles.
_PRODUCT_KERNELS = {"prompt": "tiled_product", "generated": "row_product"}


class Measured(NamedTuple):
    token_class: TokenClass
    part: Part
    tokens: int

    def __str__(self) -> str:
        part = self.part
        name = f"{part.outputs} x {part.inputs}, {part.bits} bits" if isinstance(part, MatrixFacts) else part
        return f"{name}, {self.tokens} {self.token_class} tokens"


Times = dict[Measured, float]  # in microseconds


def measure(model: LoadedModel, task: TuneTask, token_classes: Iterable[TokenClass]) -> Times:
    samples = defaultdict(list)
    for token_class in token_classes:
        for step in (_prefill_steps if token_class == "prompt" else _decode_steps)(model, task):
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


def _prefill_steps(model: LoadedModel, task: TuneTask) -> Iterator[TracedStep]:
    rounds = count(1)
    for tokens in task.prompt_tokens:
        for _ in range(task.repeats):
            yield from _traced(model, random_prompts(model.setup, next(rounds), 1, tokens), "prompt")


def _decode_steps(model: LoadedModel, task: TuneTask) -> Iterator[TracedStep]:
    # One prompt for all, so that a prefix cache spares the prefills.
    prompt = random_prompts(model.setup, 0, 1, task.context)
    for sequences in task.sequences:
        yield from _traced(model, prompt * sequences, "generated")


def _traced(model: LoadedModel, prompts: list[Prompt], token_class: TokenClass) -> list[TracedStep]:
    setup = model.setup
    if token_class == "prompt":
        setup = replace(setup, config=replace(setup.config, sampling=replace(setup.sampling, max_tokens=1)))
    for _ in model.batcher.run([Completion(setup, prompt, 0) for prompt in prompts]):
        pass
    steps = [step for step in model.observer.trace if step.token_class == token_class]
    model.batcher.start_over()
    return steps
