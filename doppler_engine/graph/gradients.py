"""Turns an inference graph into a training graph: the same ops, a LoRA adapter, and reverse-mode gradients."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lora import Parameters
from doppler_engine.graph.parts import Activation, Columns, KvCache, SoftCap, Value

# For a batch: "forward"; for each chunk of its outputs, "loss" and "loss gradient"; then "backward".
Phase = Literal["forward", "loss", "loss gradient", "backward"]


@dataclass(frozen=True)
class TrainingGraph:
    whole: Graph  # with the ops of all phases
    phases: dict[Phase, list[ops.Op]]


def differentiate(graph: Graph, parameters: Parameters) -> TrainingGraph:
    """Builds the phases with activation checkpointing: only each layer's input is kept, and the rest recomputed."""
    whole = list(_for_training(graph, parameters))
    at, select = next((at, op) for at, op in enumerate(whole) if isinstance(op, ops.SelectOutputs))
    layers, head = whole[:at], whole[at:]
    loss = training.CrossEntropy(_gradient_of(graph.logits), graph.logits)
    varying = _varying(whole)

    through_head = _Backward(head, [op.out for op in head], varying)
    at_outputs = through_head.run(head[1:], loss.out)[select.out]
    at_tokens = _gradient_of(select.x)
    kept = [part.value for stage, part in graph.stages.items() if stage.name == "attn_input"]
    through_layers = _Backward(layers, kept, varying)
    through_layers.run(layers, at_tokens)
    phases: dict[Phase, list[ops.Op]] = {
        "forward": [*layers, training.Zeros(at_tokens)],
        "loss": [*head, loss],
        "loss gradient": [*through_head.ops, training.Scatter(at_tokens, at_outputs)],
        "backward": through_layers.ops,
    }
    every_op = tuple(op for phase in phases.values() for op in phase)
    return TrainingGraph(Graph(every_op, graph.logits, {}, trained_floats=parameters.count), phases)


def _for_training(graph: Graph, parameters: Parameters) -> Iterator[ops.Op]:
    """Keys and values are needed only until their layer's attention has run, so layers of one shape share a cache."""
    caches: dict[tuple[int, int, int | None], KvCache] = {}

    def reused(cache: KvCache) -> KvCache:
        return caches.setdefault((cache.heads, cache.head_dim, cache.window), cache)

    for op in graph.ops:
        match op:
            case ops.MatMul() if lora := parameters.of_matmul.get(op):
                frozen = replace(op.out, name=f"{op.out.name} frozen")
                low = replace(op.out, name=f"{op.out.name} low", width=lora.a.rows)
                # As in inference, a bias is added after the update.
                adapted, stack = {part.module for part in lora.parts}, op.stacks[0]
                rest = (
                    replace(each, bias=None) if each.site and each.site.module in adapted else each for each in stack
                )
                yield training.Shrink(low, lora, op.x)
                yield replace(op, out=frozen, stacks=(tuple(rest),))
                yield training.Expand(op.out, lora, frozen, low, stack)
            case ops.RopeAndCache():
                yield replace(op, cache=reused(op.cache), shares=False)
            case ops.Attention():
                yield replace(op, cache=reused(op.cache))
            case _:
                yield op


def _varying(forward: Sequence[ops.Op]) -> set[Value]:
    """The values that depend on a parameter. No other needs a gradient."""
    varying: set[Value] = set()
    for op in forward:
        if isinstance(op, training.Shrink) or not varying.isdisjoint(op.inputs):
            varying.add(op.out)
    return varying


def _gradient_of(value: Value) -> Value:
    return replace(value, name=f"d {value.name}")


class _Backward:
    def __init__(self, forward: Sequence[ops.Op], kept: Collection[Value], varying: set[Value]) -> None:
        self.ops: list[ops.Op] = []
        self._producers = {op.out: op for op in forward}
        self._available = {value: value for value in kept}
        self._varying = varying

    def run(self, forward: Sequence[ops.Op], at_end: Value) -> dict[Value, Value]:
        gradients = {forward[-1].out: at_end}
        for op in reversed(forward):
            for value, term in self._rule(op, gradients[op.out]) if op.out in gradients else ():
                if value in gradients:
                    term = self._emit(ops.Add(_gradient_of(value), term, gradients[value], 1.0))
                gradients[value] = term
        return gradients

    def _emit(self, op: ops.Op) -> Value:
        self.ops.append(op)
        return op.out

    def _recompute(self, value: Value) -> Value:
        """A forward value, recomputed on first use, so that only those which one layer's rules read are alive."""
        if value not in self._available:
            op = self._producers[value]
            fields = vars(op).items()
            inputs = {name: self._recompute(field) for name, field in fields if any(field is x for x in op.inputs)}
            self._available[value] = self._emit(replace(op, out=replace(value), **inputs))
        return self._available[value]

    def _rule(self, op: ops.Op, dy: Value) -> Iterator[tuple[Value, Value]]:
        """The gradient rules. Yields each varying input of the op, with its contribution to that input's gradient."""
        recompute = self._recompute
        if isinstance(op, ops.Add):
            if op.x in self._varying:
                scale = SoftCap("softcap", op.scale, None)
                yield op.x, dy if op.scale == 1 else self._emit(ops.Activate(_gradient_of(op.x), dy, scale))
            if op.residual in self._varying:
                yield op.residual, dy
            return
        if isinstance(op, ops.Concatenate):
            yield from self._back_in_place(op, dy)
            return
        if isinstance(op, training.Expand):
            [x], low = self._producers[op.low].inputs, op.low
            yield op.frozen, dy
            yield low, self._emit(training.LoraGradient(_gradient_of(low), op.lora, dy, recompute(x), recompute(low)))
            return
        if (x := op.inputs[0]) not in self._varying:
            return
        dx = _gradient_of(x)
        match op:
            case ops.MatMul(choices=None):
                self._emit(training.MatMulGradient(dx, dy, tuple(part.weight for part in op.stacks[0])))
            case ops.Permute():
                self._emit(ops.Permute(dx, dy, op.order.argsort()))
            case training.Shrink():
                self._emit(training.ShrinkGradient(dx, op.lora, dy))
            case ops.Multiply() if op.factors not in self._varying:
                self._emit(ops.Multiply(dx, dy, recompute(op.factors)))
            case ops.Normalize():
                self._emit(training.NormGradient(dx, dy, recompute(x), op.norm))
            case ops.RopeAndCache():
                self._emit(training.RopeGradient(dx, dy, recompute(x), op))
            case ops.Attention(sinks=None, gate=None):
                # The values come through the cache, and their gradient goes back beside that of `rotated`.
                rope = self._producers[x]
                assert isinstance(rope, ops.RopeAndCache)
                values = Columns(recompute(rope.x), x.width, op.cache.heads * op.cache.head_dim)
                dx = replace(dx, width=x.width + values.width)
                self._emit(
                    training.AttentionGradient(dx, dy, recompute(x), values, recompute(op.out), rope.rotation, op)
                )
            case ops.Gate(function=Activation() as activation):
                self._emit(training.GateGradient(dx, dy, recompute(x), activation))
            case ops.Activate(function=Activation() as activation):
                self._emit(training.ActivationGradient(dx, dy, recompute(x), activation))
            case ops.Activate(function=SoftCap(cap=None)):
                self._emit(replace(op, out=dx, x=dy))
            case ops.Activate(function=SoftCap() as softcap):
                self._emit(training.SoftCapGradient(dx, dy, recompute(op.out), softcap))
            case _:
                raise NotImplementedError(f"{op.out.name} has no gradient rule")
        yield x, dx

    def _back_in_place(self, op: ops.Concatenate, dy: Value) -> Iterator[tuple[Value, Value]]:
        """Each piece's gradient, between zeros."""
        stop = 0
        for source, start, width in op.pieces:
            stop += width
            if source is not None and (x := op.sources[source]) in self._varying:
                rest = x.width * x.depth - start - width
                pieces = ops.Slice(None, 0, start), ops.Slice(0, stop - width, width), ops.Slice(None, 0, rest)
                yield x, self._emit(ops.Concatenate(_gradient_of(x), pieces, dy))
