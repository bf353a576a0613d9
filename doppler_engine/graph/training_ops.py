"""The ops that only training has. `dy` is the loss's gradient at the result of the forward op."""

from dataclasses import dataclass

from doppler_engine.graph.lora import Lora
from doppler_engine.graph.ops import Op
from doppler_engine.graph.parts import Activation, KvCache, Norm, RopeTable, SoftCap, Stack, Value


@dataclass(frozen=True)
class Heads:
    """The layout of a QKV row: a token's query heads, then its key heads, then its value heads."""

    queries: int
    keys: int
    width: int

    @classmethod
    def of(cls, row_width: int, cache: KvCache) -> "Heads":
        return cls(row_width // cache.head_dim - 2 * cache.heads, cache.heads, cache.head_dim)


@dataclass(frozen=True)
class RopeParams:
    heads: Heads
    norms: tuple[Norm, Norm] | None
    rotation: RopeTable


@dataclass(frozen=True)
class AttentionParams:
    heads: Heads
    window: int | None
    scale: float
    cap: float | None


@dataclass(frozen=True, eq=False)
class Shrink(Op):
    """LoRA's down-projection, A x."""

    x: Value
    lora: Lora


@dataclass(frozen=True, eq=False)
class LoraMatMul(Op):
    """The matmul with the frozen weights, plus LoRA B times `low` where it is adapted."""

    x: Value
    stack: Stack
    low: Value | None
    lora: Lora | None


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Applies the head norms and RoPE to the queries and keys. Values pass through."""

    x: Value
    params: RopeParams


@dataclass(frozen=True, eq=False)
class SelfAttention(Op):
    """Causal attention among the tokens of each example."""

    x: Value
    attention: AttentionParams


@dataclass(frozen=True, eq=False)
class CrossEntropy(Op):
    """Records each output's loss. `out` is the gradient of their sum."""

    logits: Value


@dataclass(frozen=True, eq=False)
class Zeros(Op): ...


@dataclass(frozen=True, eq=False)
class Scatter(Op):
    """Puts each output's row in its token's place. Other rows stay as they are."""

    dy: Value


@dataclass(frozen=True, eq=False)
class LoraGradient(Op):
    """Adds to the gradients of A and B. `out` is the gradient at `low`."""

    dy: Value
    x: Value
    low: Value
    lora: Lora


@dataclass(frozen=True, eq=False)
class MatMulGradient(Op):
    dy: Value
    stack: Stack
    dlow: Value | None
    lora: Lora | None


@dataclass(frozen=True, eq=False)
class NormGradient(Op):
    dy: Value
    x: Value
    norm: Norm


@dataclass(frozen=True, eq=False)
class RopeGradient(Op):
    dy: Value
    x: Value
    params: RopeParams


@dataclass(frozen=True, eq=False)
class AttentionGradient(Op):
    dy: Value
    x: Value
    y: Value
    attention: AttentionParams


@dataclass(frozen=True, eq=False)
class GateGradient(Op):
    dy: Value
    x: Value
    function: Activation


@dataclass(frozen=True, eq=False)
class SoftCapGradient(Op):
    dy: Value
    y: Value
    function: SoftCap
