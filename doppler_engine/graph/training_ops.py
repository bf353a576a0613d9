"""The ops that only training has. `dy` is the loss's gradient at the result of the forward op."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.graph import ops
from doppler_engine.graph.lora import Block, Lora, Slot
from doppler_engine.graph.ops import Op
from doppler_engine.graph.parts import Activation, Columns, Norm, RopeTable, SoftCap, Stack, Value


class View(NamedTuple):
    """Some columns of a value, or a matrix in one of the optimiser's arrays."""

    source: Columns | tuple[Slot, Block]
    is_transposed: bool = False

    @classmethod
    def of(cls, value: Value, columns: slice = slice(None)) -> "View":
        start, stop, _ = columns.indices(value.width)
        return cls(Columns(value, start, stop - start))

    @property
    def transposed(self) -> "View":
        return View(self.source, not self.is_transposed)


class ThinProduct(NamedTuple):
    """out = addend + left @ (right * scale) + bias. Its sums are chains, unless it `has_lanes`."""

    out: View
    left: View
    right: View
    scale: float = 1.0
    addend: View | None = None
    bias: Tensor | None = None
    has_lanes: bool = False


@dataclass(frozen=True, eq=False)
class LoraOp(Op):
    """An op on the matrices that are being trained. To a backend it is only some products."""

    lora: Lora

    def products(self) -> Iterator[ThinProduct]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Shrink(LoraOp):
    """LoRA's down-projection, A x."""

    x: Value

    def products(self) -> Iterator[ThinProduct]:
        a = View(("parameters", self.lora.a))
        yield ThinProduct(View.of(self.out), View.of(self.x), a.transposed, has_lanes=True)


@dataclass(frozen=True, eq=False)
class Expand(LoraOp):
    """The frozen matmul's result plus, for each adapted projection, B times `low` and then its bias."""

    frozen: Value
    low: Value
    stack: Stack

    def products(self) -> Iterator[ThinProduct]:
        for projection, stop in zip(self.stack, accumulate(each.outputs for each in self.stack), strict=True):
            outputs = slice(stop - projection.outputs, stop)
            part = next((part for part in self.lora.parts if part.outputs.start < stop <= part.outputs.stop), None)
            # A projection that is not adapted has a B of rank 0.
            lows, b = slice(0), Block(0, projection.outputs, 0)
            if part:
                first = part.b.start + (outputs.start - part.outputs.start) * part.b.columns
                lows, b = part.lows, Block(first, projection.outputs, part.b.columns)
            yield ThinProduct(
                View.of(self.out, outputs),
                View.of(self.low, lows),
                View(("parameters", b)).transposed,
                self.lora.scale,
                addend=View.of(self.frozen, outputs),
                bias=projection.bias if part else None,
            )


@dataclass(frozen=True, eq=False)
class LoraGradient(LoraOp):
    """Adds to the gradients of A and B. `out` is the gradient at `low`."""

    dy: Value
    x: Value
    low: Value

    def products(self) -> Iterator[ThinProduct]:
        for part in self.lora.parts:
            dy, db = View.of(self.dy, part.outputs), View(("gradients", part.b))
            yield ThinProduct(db, dy.transposed, View.of(self.low, part.lows), self.lora.scale, addend=db)
            yield ThinProduct(View.of(self.out, part.lows), dy, View(("parameters", part.b)), self.lora.scale)
        da = View(("gradients", self.lora.a))
        yield ThinProduct(da, View.of(self.out).transposed, View.of(self.x), addend=da)


@dataclass(frozen=True, eq=False)
class ShrinkGradient(LoraOp):
    dy: Value

    def products(self) -> Iterator[ThinProduct]:
        yield ThinProduct(View.of(self.out), View.of(self.dy), View(("parameters", self.lora.a)))


@dataclass(frozen=True, eq=False)
class CrossEntropy(Op):
    """`out` is the gradient of the sum of the outputs' losses.

    The readback gets the target's logit less the highest, and then the softmax's denominator, an integer, in three
    parts. That is 0 if a logit is not finite.
    """

    logits: Value

    @property
    def readback_width(self) -> int:
        return 4


@dataclass(frozen=True, eq=False)
class Zeros(Op): ...


@dataclass(frozen=True, eq=False)
class Scatter(Op):
    """Puts each output's row in its token's place. Other rows stay as they are."""

    dy: Value


@dataclass(frozen=True, eq=False)
class MatMulGradient(Op):
    """dy @ weights"""

    dy: Value
    weights: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class NormGradient(Op):
    dy: Value
    x: Value
    norm: Norm


@dataclass(frozen=True, eq=False)
class RopeGradient(Op):
    """`dy` is an AttentionGradient's result."""

    dy: Value
    x: Value
    forward: ops.RopeAndCache


@dataclass(frozen=True, eq=False)
class AttentionGradient(Op):
    """`out` has the gradients at the queries and keys, laid out as `rotated` is, and then those at the values."""

    dy: Value
    rotated: Value
    values: Columns
    y: Value
    rotation: RopeTable | None
    forward: ops.Attention


@dataclass(frozen=True, eq=False)
class GateGradient(Op):
    dy: Value
    x: Value
    function: Activation


@dataclass(frozen=True, eq=False)
class ActivationGradient(Op):
    dy: Value
    x: Value
    function: Activation


@dataclass(frozen=True, eq=False)
class SoftCapGradient(Op):
    dy: Value
    y: Value
    function: SoftCap
