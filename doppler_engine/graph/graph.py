"""A model as a list of ops, and the builder with which a model is written."""

from dataclasses import dataclass

from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.graph import ops
from doppler_engine.graph.ops import Cache, Norm, Op, Projection, Rotation, Value


@dataclass(frozen=True)
class Graph:
    """Ops in the order in which they run. Tokens are drawn from, or scored by, the last op's value."""

    ops: tuple[Op, ...]

    @property
    def logits(self) -> Value:
        return self.ops[-1].out

    @property
    def caches(self) -> list[Cache]:
        return [op.cache for op in self.ops if isinstance(op, ops.Attend)]


class Builder:
    def __init__(self) -> None:
        self._ops: list[Op] = []

    def graph(self) -> Graph:
        return Graph(tuple(self._ops))

    def _emit(self, op: Op) -> Value:
        self._ops.append(op)
        return op.out

    def embed(self, name: str, table: Tensor) -> Value:
        return self._emit(ops.Embed(Value(name, table.shape[1], "tokens"), table))

    def rms_norm(self, name: str, x: Value, norm: Norm) -> Value:
        return self._emit(ops.RmsNorm(_like(x, name), x, norm))

    def linear(self, name: str, x: Value, projection: Projection) -> Value:
        return self._emit(ops.Linear(Value(name, projection.outputs, x.axis), x, projection))

    def rotate_and_store(
        self, name: str, queries: Value, keys: Value, values: Value, rotation: Rotation, cache: Cache
    ) -> Value:
        return self._emit(ops.RotateAndStore(_like(queries, name), queries, keys, values, rotation, cache))

    def attend(self, name: str, queries: Value, cache: Cache, scale: float) -> Value:
        return self._emit(ops.Attend(_like(queries, name), queries, cache, scale))

    def swiglu(self, name: str, gate: Value, up: Value) -> Value:
        return self._emit(ops.SwiGlu(_like(gate, name), gate, up))

    def add(self, name: str, residual: Value, branch: Value) -> Value:
        return self._emit(ops.Add(_like(residual, name), residual, branch))

    def select_outputs(self, name: str, x: Value) -> Value:
        return self._emit(ops.SelectOutputs(Value(name, x.width, "outputs"), x))


def _like(value: Value, name: str) -> Value:
    return Value(name, value.width, value.axis)
