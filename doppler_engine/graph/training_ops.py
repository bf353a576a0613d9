"""The ops that only training has. `dy` is the loss's gradient at the result of the forward op."""

from dataclasses import dataclass

from doppler_engine.graph.lora import Lora
from doppler_engine.graph.ops import Op
from doppler_engine.graph.parts import Cache, Norm, Plain, Rotation, Squash, Stack, Value


@dataclass(frozen=True)
class Heads:
    """A row that holds a token's query heads, then its key heads, then its value heads."""

    queries: int
    keys: int
    width: int

    @classmethod
    def of(cls, row_width: int, cache: Cache) -> "Heads":
        return cls(row_width // cache.head_dim - 2 * cache.heads, cache.heads, cache.head_dim)


@dataclass(frozen=True)
class Turning:
    heads: Heads
    norms: tuple[Norm, Norm] | None
    rotation: Rotation


@dataclass(frozen=True)
class Attention:
    heads: Heads
    window: int | None
    scale: float
    cap: float | None


@dataclass(frozen=True, eq=False)
class Shrink(Op):
    """A x"""

    x: Value
    lora: Lora


@dataclass(frozen=True, eq=False)
class Project(Op):
    """The frozen product, plus B times `low` where it is adapted."""

    x: Value
    stack: Stack
    low: Value | None
    lora: Lora | None


@dataclass(frozen=True, eq=False)
class Turn(Op):
    """Norms and turns the query and key heads. Values pass through."""

    x: Value
    turning: Turning


@dataclass(frozen=True, eq=False)
class SelfAttend(Op):
    """Causal attention among the tokens of each example."""

    x: Value
    attention: Attention


@dataclass(frozen=True, eq=False)
class CrossEntropy(Op):
    """Notes each output's loss. `out` is the gradient of their sum."""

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
class ProjectGradient(Op):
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
class TurnGradient(Op):
    dy: Value
    x: Value
    turning: Turning


@dataclass(frozen=True, eq=False)
class AttendGradient(Op):
    dy: Value
    x: Value
    y: Value
    attention: Attention


@dataclass(frozen=True, eq=False)
class GateGradient(Op):
    dy: Value
    x: Value
    function: Plain


@dataclass(frozen=True, eq=False)
class SquashGradient(Op):
    dy: Value
    y: Value
    function: Squash
