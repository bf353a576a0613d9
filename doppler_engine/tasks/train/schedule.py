"""All that the seed and the config decide: the split, the adapter's start, and each step's examples and rate."""

import logging
import math
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, ceil_div
from doppler_engine.artifacts.adapters.adapter import LoraAdapter
from doppler_engine.backends.arithmetic import cos_and_sin, power
from doppler_engine.backends.training import AdamStep
from doppler_engine.errors import refuse
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lora import Parameters
from doppler_engine.tasks.train.config import LoraConfig, TrainConfig
from doppler_engine.tasks.train.examples import Example

log = logging.getLogger(__name__)

Records = list[list[Example]]
Matrices = dict[str, tuple[Floats, Floats]]


class _Draw(IntEnum):
    SPLIT = 0
    START = 1
    ORDER = 2


def _random_bits(count: int, seed: int, draw: _Draw, epoch: int) -> NDArray[Any]:
    """NumPy promises the same raw bits in every release, but not the same shuffles or floats."""
    return np.asarray(np.random.PCG64([draw, epoch, seed]).random_raw(count))


@lru_cache(maxsize=1)
def _permutation(count: int, seed: int, draw: _Draw, epoch: int) -> Ints:
    return np.argsort(_random_bits(count, seed, draw, epoch), kind="stable")


def split(records: Records, share: float, seed: int) -> tuple[Records, Records]:
    """For training and for validation, each in the file's order."""
    if (count := max(1, round(share * len(records)))) >= len(records):
        raise refuse("task.validation", f"{share} of {len(records)} record(s) leaves none to train on; use null")
    held = set(_permutation(len(records), seed, _Draw.SPLIT, 0)[:count].tolist())
    return [each for at, each in enumerate(records) if at not in held], [records[at] for at in sorted(held)]


def starting_values(parameters: Parameters, seed: int) -> Floats:
    """As in PEFT: A is uniform within 1 / sqrt(inputs), and B is zero."""
    values: Floats = (_random_bits(parameters.count, seed, _Draw.START, 0) / 2.0**63 - 1).astype(np.float32)
    drawn = parameters.matrices(values).items()
    return parameters.flattened({module: (a / math.sqrt(a.shape[1]), np.zeros_like(b)) for module, (a, b) in drawn})


def continued(adapter: LoraAdapter, graph: Graph, lora: LoraConfig, fresh: Matrices) -> Matrices:
    """Starting matrices that compute the adapter's function. The fresh ones fill in what it lacks."""
    given = Adaptation(((adapter, lora.rank / lora.alpha),)).of_modules(graph)
    if missing := sorted({module.rpartition(".")[2] for module in given.keys() - fresh.keys()}):
        raise refuse("task.lora.target_modules", f"leaves out {', '.join(missing)}, which {adapter.source} adapts")
    ranks = {len(a) for a, _ in given.values()}
    if max(ranks) > lora.rank:
        raise refuse("task.lora.rank", f"must be at least {max(ranks)}, the rank of {adapter.source}")
    if ranks != {lora.rank} or len(given) < len(fresh):
        log.info("task.lora has a higher rank or more modules than %s; what it adds starts afresh", adapter.source)
    if not all(math.isclose(update.scale, lora.alpha / lora.rank) for update in adapter.updates.values()):
        log.info("the B matrices of %s are rescaled for task.lora's alpha / rank", adapter.source)
    return fresh | {
        module: (np.vstack([a, fresh[module][0][len(a) :]]), np.hstack([b, fresh[module][1][:, len(a) :]]))
        for module, (a, b) in given.items()
    }


def in_batches(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    return [examples[first : first + size] for first in range(0, len(examples), size)]


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


class Schedule:
    """Steps and epochs count from 1. An epoch's last step may have fewer examples."""

    def __init__(self, examples: Sequence[Example], task: TrainConfig, seed: int) -> None:
        self._examples, self._task, self._seed = examples, task, seed
        self._step_size = task.batch_size * task.gradient_accumulation
        self._epoch_steps = ceil_div(len(examples), self._step_size)
        all_steps = task.epochs * self._epoch_steps
        self.steps = min(all_steps, task.max_steps or all_steps)

    def epoch(self, step: int) -> int:
        return ceil_div(step, self._epoch_steps)

    def examples(self, step: int) -> list[Example]:
        count, first = len(self._examples), (step - 1) % self._epoch_steps * self._step_size
        order = _permutation(count, self._seed, _Draw.ORDER, self.epoch(step)) if self._task.shuffle else range(count)
        return [self._examples[index] for index in order[first : first + self._step_size]]

    def validates(self, step: int) -> bool:
        return step == self.steps or _is_due(step, self._task.validate_every)

    def saves_checkpoint(self, step: int) -> bool:
        return _is_due(step, self._task.checkpoint_every)

    def learning_rate(self, step: int) -> float:
        optimizer = self._task.optimizer
        if step <= optimizer.warmup_steps:
            return optimizer.learning_rate * step / optimizer.warmup_steps
        done = (step - 1 - optimizer.warmup_steps) / (self.steps - optimizer.warmup_steps)
        cosine = cos_and_sin(np.array([math.pi * done]))[0].item()
        left = {"none": 1.0, "linear": 1 - done, "cosine": (1 + cosine) / 2}
        return optimizer.learning_rate * left[optimizer.decay]

    def adam_step(self, step: int, tokens: int) -> AdamStep:
        optimizer, rate = self._task.optimizer, self.learning_rate(step)
        return AdamStep(
            gradient_scale=1 / tokens,
            max_norm=optimizer.max_gradient_norm or 0.0,
            mean_rate=1 - optimizer.beta1,
            square_rate=1 - optimizer.beta2,
            root_scale=1 / math.sqrt(1 - power(optimizer.beta2, step)),
            eps=optimizer.eps,
            kept=1 - rate * optimizer.weight_decay,
            step_size=rate / (1 - power(optimizer.beta1, step)),
        )
