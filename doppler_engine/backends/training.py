"""What passes between task=train and a backend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.arithmetic import logprobs
from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.step import Step
from doppler_engine.graph.gradients import Phase
from doppler_engine.graph.graph import Graph

NORM_PARTS = 16384  # in which a device adds up the gradient's squares
# As in PyTorch, this is added to the norm that clipping divides by.
_CLIP_EPS = 1e-6


class TrainingCapacity(NamedTuple):
    examples: int
    tokens: int
    positions: int
    outputs: int  # of one chunk of the loss

    def of_steps(self, graph: Graph) -> Capacity:
        """A batch runs as a step that scores. Each token has a page of the cache to itself."""
        return Capacity(
            sequences=self.examples,
            prompt_tokens=self.tokens,
            draft_tokens=0,
            draft_siblings=0,
            positions=self.positions,
            page_size=1,
            pages=self.tokens,
            snapshots=0,
            windows=tuple(cache.window for cache in graph.caches),
            cache_dtype="f32",
            compression=None,
            top_logprobs=0,
            generates=False,
            scores=True,
            traced=False,
        )


@dataclass(frozen=True)
class Batch:
    """Packed training examples, each starting at position 0."""

    token_ids: Ints
    positions: Ints
    spans: list[tuple[int, int]]
    outputs: Ints  # the tokens whose next token counts
    targets: Ints  # those next tokens

    def step(self, capacity: Capacity) -> Step:
        starts, stops = np.transpose(self.spans)
        pages = np.minimum(starts[:, None] + np.arange(capacity.positions), stops[:, None] - 1)
        return Step(
            token_ids=self.token_ids,
            positions=self.positions,
            sequences=np.repeat(np.arange(len(starts)), stops - starts),
            page_tables=np.repeat(pages[:, None], len(capacity.pools), axis=1),
            outputs=self.outputs,
            targets=self.targets,
            new_samplers={},
            masks={},
            states=None,
            drafting=None,
            adaptations={},
        )


def phases(step: Step, learns: bool, chunk: int) -> Iterator[tuple[Phase, Step]]:
    """The phases in running order. Those of the loss get a chunk of the outputs at a time."""
    yield "forward", step
    for first in range(0, len(step.outputs), chunk):
        part = replace(step, outputs=step.outputs[first : first + chunk], targets=step.targets[first : first + chunk])
        yield "loss", part
        if learns:
            yield "loss gradient", part
    if learns:
        yield "backward", step


def mass_parts(mass: int) -> tuple[int, int, int]:
    """A softmax's denominator in parts that are exact as floats: its whole number, and two of its fraction."""
    return mass >> 40, mass >> 16 & 0xFFFFFF, mass & 0xFFFF


def losses_of(readback: Floats) -> Floats:
    """From the rows that CrossEntropy wrote. They are the negated log-probabilities that scoring gives."""
    with np.errstate(all="ignore"):
        masses = readback[:, 1:].astype(np.int64) @ [1 << 40, 1 << 16, 1]
        return np.where(masses > 0, 0 - logprobs(readback[:, :1], masses)[:, 0], np.float32("nan"))


def without_negative_zeros(values: Floats) -> Floats:
    """A copy. The arithmetic leaves the sign of a zero open, so it must not reach a file."""
    return values + np.float32(0)


class AdamStep(NamedTuple):
    """One AdamW update. The gradient is multiplied by `gradient_scale` and clipped to `max_norm`; then:

    parameters = kept * parameters - step_size * means / (sqrt(squares) * root_scale + eps)
    """

    gradient_scale: float
    max_norm: float  # 0 for no clipping
    mean_rate: float  # 1 - beta1, and 1 - beta2: in float32, the betas themselves would lose digits of these
    square_rate: float
    root_scale: float
    eps: float
    kept: float
    step_size: float

    def norm_and_clipping(self, partial_squares: Floats) -> tuple[float, float]:
        """The scaled gradient's norm, and the factor that clips it."""
        norm = math.sqrt(math.fsum(partial_squares.tolist()))
        return norm, min(1.0, self.max_norm / (norm + _CLIP_EPS)) if self.max_norm else 1.0
