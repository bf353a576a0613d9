"""The ops. Each reads values and defines one, `out`."""

from dataclasses import dataclass
from typing import NamedTuple

from doppler_engine.arrays import Ints
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.graph import parts
from doppler_engine.graph.edits import EditSite

UNIT_LENGTH_EPS = 1e-6
SIGMOID_SUM_EPS = 1e-20


@dataclass(frozen=True, eq=False)
class Op:
    out: parts.Value

    @property
    def inputs(self) -> list[parts.Value]:
        fields = (field.value if isinstance(field, parts.Columns) else field for field in vars(self).values())
        return [field for field in fields if isinstance(field, parts.Value) and field is not self.out]

    @property
    def readback_width(self) -> int:
        """The floats that it sends to the host for each token."""
        return 0


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """An embedding lookup, by token id or by position."""

    table: Tensor
    scale: float
    by_position: bool


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    x: parts.Value
    norm: parts.Norm


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """x @ weights.T + bias. With `choices` there is a stack for each expert, and a token uses only its chosen ones."""

    x: parts.Value
    stacks: tuple[parts.Stack, ...]
    choices: parts.Value | None


@dataclass(frozen=True, eq=False)
class Permute(Op):
    """x[:, order]"""

    x: parts.Value
    order: Ints


@dataclass(frozen=True, eq=False)
class Activate(Op):
    x: parts.Value
    function: parts.Activation | parts.SoftCap


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """A gated linear unit: the activation of x's first half, times its second half."""

    x: parts.Value
    function: parts.Activation | parts.ClampedSwiGlu


@dataclass(frozen=True, eq=False)
class Add(Op):
    """residual + scale * x"""

    x: parts.Value
    residual: parts.Value
    scale: float


@dataclass(frozen=True, eq=False)
class Multiply(Op):
    """x * factors, element by element, or with one factor for a whole row."""

    x: parts.Value
    factors: parts.Value


class Slice(NamedTuple):
    """Neighbouring elements of one of an op's `sources`, or zeros. A token's rows count as if laid end to end."""

    source: int | None
    start: int
    width: int


@dataclass(frozen=True, eq=False)
class Concatenate(Op):
    """Pieces of up to three values, end to end. It also slices, and reshapes between width and depth."""

    pieces: tuple[Slice, ...]
    x: parts.Value
    y: parts.Value | None = None
    z: parts.Value | None = None

    @property
    def sources(self) -> list[parts.Value]:
        return [source for source in (self.x, self.y, self.z) if source]


@dataclass(frozen=True, eq=False)
class SelectOutputs(Op):
    x: parts.Value


@dataclass(frozen=True, eq=False)
class RopeAndCache(Op):
    """Applies the head norms and RoPE to the queries and keys, which `out` holds. x begins with q, k and v.

    Keys and values go to the KV cache, unless an earlier layer has written them there and this op only `shares` it.
    A backend may permute the elements of query and key heads alike.
    """

    x: parts.Value
    norms: tuple[parts.Norm, parts.Norm] | None
    rotation: parts.RopeTable | None
    cache: parts.KvCache
    shares: bool = False


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Causal grouped-query attention over the KV cache, which holds this step's keys already.

    A sink is a head's score for a key without a value. The result is multiplied by sigmoid(gate).
    Where keys are their own values, the elements of a result that RoPE turned may be in either order.
    """

    rotated: parts.Value
    cache: parts.KvCache
    scale: float
    cap: float | None
    sinks: Tensor | None
    gate: parts.Columns | None


@dataclass(frozen=True, eq=False)
class TopKRouter(Op):
    """The ids of each token's top-k experts, best first and ties to the lowest id, and then their weights.

    The weights are a softmax over all experts or, with `normalize`, the chosen. With `sigmoid`, they are the logits'
    sigmoids, over their sum if it normalises. Each is then multiplied by its expert's scale. The ids also go to the
    readback.
    """

    logits: parts.Value
    normalize: bool
    sigmoid: parts.SigmoidRouting | None = None
    scales: Tensor | None = None

    @property
    def readback_width(self) -> int:
        return self.out.width // 2


@dataclass(frozen=True, eq=False)
class MixExperts(Op):
    """The weighted sum of each token's expert outputs, added in the order of their rank."""

    x: parts.Value
    choices: parts.Value


@dataclass(frozen=True, eq=False)
class Convolve(Op):
    """A causal convolution of each channel over time, then SiLU; or, with gates, after * conv(before * x)."""

    x: parts.Columns
    taps: Tensor  # [channel, 1, age], oldest first
    bias: Tensor | None
    before: parts.Columns | None
    after: parts.Columns | None
    state: parts.RecurrentState  # [age, channel]


@dataclass(frozen=True, eq=False)
class DeltaScan(Op):
    """The gated delta rule. x is queries, keys and values; queries and keys are first scaled to unit length.

    For each head: S *= exp(-exp(log_rates) * softplus(steps + step_bias)); S += k (v - k S) * sigmoid(strengths);
    out = q S / sqrt(key width).
    """

    x: parts.Value
    strengths: parts.Columns
    steps: parts.Columns
    log_rates: Tensor
    step_bias: Tensor
    key_heads: int
    state: parts.RecurrentState  # [value head, key width, value width]


@dataclass(frozen=True, eq=False)
class SelectiveScan(Op):
    """Mamba-2's recurrence. x is the heads' inputs u, and then the vectors B and C, which all heads share.

    For each head, with dt = softplus(steps + step_bias): S = S * exp(-exp(log_rates) * dt) + B (u * dt);
    out = C S + u * skips.
    """

    x: parts.Value
    steps: parts.Columns
    log_rates: Tensor
    step_bias: Tensor
    skips: Tensor
    state: parts.RecurrentState  # [head, element of B, element of u]


@dataclass(frozen=True, eq=False)
class GatedHeadNorm(Op):
    """The norm of each head, times silu(gate)."""

    x: parts.Value
    gate: parts.Columns
    norm: parts.Norm


@dataclass(frozen=True, eq=False)
class Intervene(Op):
    """x, after those of each token's edits in the step that are for this site."""

    x: parts.Value
    site: EditSite


@dataclass(frozen=True, eq=False)
class Observe(Op):
    """A probe. Its `out` goes to the readback, which the host receives with the step. It never affects fusion."""

    x: parts.Value

    @property
    def readback_width(self) -> int:
        return self.out.width


@dataclass(frozen=True, eq=False)
class Record(Observe):
    """Copies some elements of each token's rows, indexed as if those were flattened."""

    elements: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class CheckFinite(Observe):
    """1 for a token whose row has a NaN or an infinity, and otherwise 0."""
