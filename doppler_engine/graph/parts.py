"""The operands of ops: activations, weights with their settings, KV caches and recurrent states."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.artifacts.tensor import Tensor

# "tokens" has a row for each token of a step; "outputs" only for those from which a token is drawn.
Axis = Literal["tokens", "outputs"]


@dataclass(frozen=True, eq=False)
class Value:
    """A float32 matrix with `depth` rows for each token: one, or one for each of its chosen experts."""

    name: str
    width: int
    axis: Axis
    depth: int

    def split(self, *widths: int) -> list["Columns"]:
        return [Columns(self, sum(widths[:index]), width) for index, width in enumerate(widths)]


@dataclass(frozen=True)
class Columns:
    value: Value
    start: int
    width: int


@dataclass(frozen=True)
class Site:
    """A projection that LoRA can adapt. Of every `period` outputs of its module, it has the `run` from `first` on."""

    layer: int
    role: str
    module: str
    first: int
    run: int
    period: int
    # Where the matmul reads its input permuted, as act-order weights need: the module's own column for each.
    order: Ints | None = field(default=None, compare=False)

    def rows(self, outputs: int) -> Ints:
        """The module's row for each of the projection's outputs."""
        turn, place = np.divmod(np.arange(outputs), self.run)
        return np.asarray(turn * self.period + self.first + place)


@dataclass(frozen=True)
class Projection:
    """y = x @ weight.T + bias"""

    weight: Tensor
    bias: Tensor | None
    site: Site | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


# Projections of one input, fused into one matmul with their outputs concatenated.
Stack = tuple[Projection, ...]


def stacked_bias(stacks: tuple[Stack, ...]) -> Floats | None:
    """The concatenated biases, a row for each stack, or None if there are none."""
    if not any(part.bias for part in stacks[0]):
        return None
    parts = (part for stack in stacks for part in stack)
    biases = [part.bias.whole() if part.bias else np.zeros(part.outputs, np.float32) for part in parts]
    return np.concatenate(biases).reshape(len(stacks), -1)


@dataclass(frozen=True)
class Norm:
    """y = x / sqrt(mean(x * x) + eps) * (gain + gain_offset). With a bias it is LayerNorm, and centres x first."""

    gain: Tensor
    gain_offset: float
    bias: Tensor | None
    eps: float

    def gains(self) -> Floats:
        return self.gain.whole() + np.float32(self.gain_offset)


@dataclass(frozen=True, eq=False)
class RopeTable:
    """`table[position, i]` is the cosine and sine that rotate a head's pair i. Later elements are not rotated."""

    table: Floats
    is_interleaved: bool  # pair i is elements 2i and 2i + 1, and otherwise i and i + pairs

    @property
    def pairs(self) -> int:
        return int(self.table.shape[1])

    def pair_order(self, head_dim: int) -> Ints:
        """A head's elements, ordered so that the two of each pair are neighbours."""
        order = np.arange(head_dim)
        if not self.is_interleaved:
            order[: 2 * self.pairs] = order[: 2 * self.pairs].reshape(2, -1).T.ravel()
        return order


@dataclass(frozen=True, eq=False)
class KvCache:
    """One layer's KV cache. With a sliding window, a token sees itself and the `window` - 1 before it."""

    name: str
    heads: int
    head_dim: int
    window: int | None
    has_values: bool = True  # otherwise a key is its own value, as in latent attention

    @property
    def value_heads(self) -> int:
        return self.heads * self.has_values


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """The state that a recurrent op carries from one token to the next. At position 0 it is all zeros."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Activation:
    """An activation without settings. `gelu` is the tanh approximation of `exact_gelu`."""

    name: Literal["silu", "gelu", "exact_gelu", "sigmoid"]


@dataclass(frozen=True)
class ClampedSwiGlu:
    """g * sigmoid(alpha * g) * (up + 1), with g = min(gate, limit) and up clamped to the limit."""

    name: Literal["clamped_swiglu"]
    alpha: float
    limit: float


@dataclass(frozen=True)
class SoftCap:
    """z = x * scale; then cap * tanh(z / cap) if there is a cap."""

    name: Literal["softcap"]
    scale: float
    cap: float | None


@dataclass(frozen=True)
class SigmoidRouting:
    """Experts are ranked by sigmoid(logit) + bias, within the groups whose two best have the highest sums."""

    bias: Tensor
    groups: int
    chosen_groups: int
