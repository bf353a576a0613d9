"""The ops. Each reads values and defines one, `out`. A value is a float32 matrix with a row per token."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.tensor import Tensor

# "tokens" has a row for each token of a step; "outputs" only for those from which a token is drawn.
Axis = Literal["tokens", "outputs"]


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    width: int
    axis: Axis


@dataclass(frozen=True)
class Projection:
    """y = x @ weight.T + bias"""

    weight: Tensor
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True)
class Norm:
    """y = x / sqrt(mean(x * x) + eps) * gain"""

    gain: Tensor
    eps: float


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values."""

    name: str
    heads: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Rotation:
    """RoPE: `table[position, i]` is the cosine and sine that turn a head's elements i and i + head_dim / 2."""

    table: Floats


@dataclass(frozen=True)
class Embed:
    out: Value
    table: Tensor


@dataclass(frozen=True)
class RmsNorm:
    out: Value
    x: Value
    norm: Norm


@dataclass(frozen=True)
class Linear:
    out: Value
    x: Value
    projection: Projection


@dataclass(frozen=True)
class RotateAndStore:
    """Rotates queries and keys, and writes keys and values to the cache. `out` is the rotated queries."""

    out: Value
    queries: Value
    keys: Value
    values: Value
    rotation: Rotation
    cache: Cache


@dataclass(frozen=True)
class Attend:
    """Causal grouped-query attention over the cache, which holds this step's keys already."""

    out: Value
    queries: Value
    cache: Cache
    scale: float


@dataclass(frozen=True)
class SwiGlu:
    out: Value
    gate: Value
    up: Value


@dataclass(frozen=True)
class Add:
    out: Value
    residual: Value
    branch: Value


@dataclass(frozen=True)
class SelectOutputs:
    out: Value
    x: Value


@dataclass(frozen=True)
class ThenAdd:
    residual: Value


@dataclass(frozen=True)
class ThenSwiGlu:
    """Of the two projections, gate and up."""


@dataclass(frozen=True)
class ThenRotateAndStore:
    """Of the three projections, queries, keys and values."""

    rotation: Rotation
    cache: Cache


Epilogue = ThenAdd | ThenSwiGlu | ThenRotateAndStore | None


@dataclass(frozen=True)
class Product:
    """Made by fusion: projections of one input, with the norm before them and the op after them."""

    out: Value
    x: Value
    norm: Norm | None
    projections: tuple[Projection, ...]
    epilogue: Epilogue


Op = Embed | RmsNorm | Linear | RotateAndStore | Attend | SwiGlu | Add | SelectOutputs | Product


def inputs_of(op: Op) -> list[Value]:
    found = [value for name, value in vars(op).items() if name != "out" and isinstance(value, Value)]
    if isinstance(op, Product) and isinstance(op.epilogue, ThenAdd):
        found.append(op.epilogue.residual)
    return found


def stacked_bias(projections: tuple[Projection, ...]) -> Floats | None:
    if not any(part.bias for part in projections):
        return None
    return np.concatenate(
        [part.bias.whole() if part.bias else np.zeros(part.outputs, np.float32) for part in projections]
    )
