"""What passes between task=train and a backend."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from doppler_engine.arrays import Ints
from doppler_engine.graph.gradients import Phase

# The optimiser's arrays, with a float for every parameter. `means` and `squares` are AdamW's two moments.
Slot = Literal["parameters", "gradients", "means", "squares"]
SLOTS: tuple[Slot, ...] = ("parameters", "gradients", "means", "squares")
# As in PyTorch, this is added to the norm that clipping divides by.
CLIP_EPS = 1e-6


class TrainingCapacity(NamedTuple):
    tokens: int
    outputs: int  # of one chunk of the loss


@dataclass(frozen=True)
class Batch:
    """Packed training examples, each starting at position 0."""

    token_ids: Ints
    positions: Ints
    spans: list[tuple[int, int]]
    outputs: Ints  # the tokens whose next token counts
    targets: Ints  # those next tokens

    def phases(self, learns: bool, chunk: int) -> Iterator[tuple[Phase, slice]]:
        """The phases in running order, each with its chunk of the outputs."""
        yield "forward", slice(0)
        for first in range(0, len(self.outputs), chunk):
            yield "loss", slice(first, first + chunk)
            if learns:
                yield "loss gradient", slice(first, first + chunk)
        if learns:
            yield "backward", slice(0)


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
