"""The kernels of each op of training."""

import numpy as np

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.gpu.dispatch import Dispatch, StepShape, padded
from doppler_engine.backends.gpu.lowering import rowwise
from doppler_engine.backends.gpu.lowering.context import Dispatches, Operands, constants, given, need_quads
from doppler_engine.backends.gpu.packing import vector_buffer
from doppler_engine.backends.gpu.training.matmul import (
    TrainingContext,
    lora_gradient,
    project,
    project_gradient,
    shrink,
)
from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.parts import Value
from doppler_engine.graph.passes import Fused

_THREADS = 64
_ATTENTION_TILE = 32


def lower(context: TrainingContext, op: ops.Op) -> Dispatches:
    alone = Fused(op.out, None, op, None)
    match op:
        case ops.Embed():
            yield from rowwise.embed(context, op, alone, None)
        case ops.Normalize():
            yield from rowwise.normalize(context, op, alone)
        case ops.SelectOutputs():
            yield from rowwise.select_outputs(context, op)
        case ops.Add() | training.Zeros() | training.Scatter():
            yield _elementwise(context, op, given())
        case ops.Gate() | ops.Activate() | training.GateGradient() | training.SoftCapGradient():
            yield _elementwise(context, op, given(function=op.function))
        case training.Shrink():
            yield from shrink(context, op)
        case training.LoraMatMul():
            yield from project(context, op)
        case training.LoraGradient():
            yield from lora_gradient(context, op)
        case training.MatMulGradient():
            yield from project_gradient(context, op)
        case training.NormGradient():
            operands = _values(context, op) | constants(op, "gain", op.norm.gains())
            yield _by_rows(context, op, "norm_gradient", operands | given(columns=op.x.width, eps=op.norm.eps))
        case training.CrossEntropy():
            sizes = given(vocabulary=op.out.width, stride=padded(op.out.width), losses=context.losses)
            yield _by_rows(context, op, "cross_entropy", _values(context, op) | sizes)
        case training.Rope() | training.RopeGradient():
            yield _turn(context, op)
        case training.SelfAttention() | training.AttentionGradient():
            yield from _attention(context, op)
        case _:
            raise NotImplementedError(type(op).__name__)


def _values(context: TrainingContext, op: ops.Op) -> Operands:
    """Each under the name of the op's field."""
    return context.values(**{name: field for name, field in vars(op).items() if isinstance(field, Value)})


def _by_rows(context: TrainingContext, op: ops.Op, kernel: str, operands: Operands) -> Dispatch:
    axis = op.out.axis
    return context.dispatch(op.out.name, f"training/{kernel}", operands | given(axis=axis), lambda s: s.rows(axis))


def _elementwise(context: TrainingContext, op: ops.Op, operands: Operands) -> Dispatch:
    values = _values(context, op)
    inputs = tuple(name for name in values.buffers if name != "out")
    # It takes an element of its narrowest value at a time.
    narrowest = min((*op.inputs, op.out), key=lambda value: value.width)
    operands |= values | given(kind=type(op).__name__, inputs=inputs, width=narrowest.width, axis=narrowest.axis)
    return context.dispatch(op.out.name, "training/elementwise", operands, lambda shape: shape.rows(narrowest.axis))


def _heads(heads: training.Heads) -> Operands:
    need_quads(heads.width)
    return given(heads=heads.queries, kv_heads=heads.keys, head_dim=heads.width)


def _turn(context: TrainingContext, op: training.Rope | training.RopeGradient) -> Dispatch:
    rotation, norms, all_heads = op.turning.rotation, op.turning.norms, op.out.width // op.turning.heads.width
    turns = vector_buffer(rotation, "the RoPE table", rotation.table, "lower task.max_seq_len")
    operands = _values(context, op) | _heads(op.turning.heads) | given(turns=turns, turned_pairs=rotation.pairs)
    operands |= given(is_gradient=isinstance(op, training.RopeGradient), eps=norms and norms[0].eps, threads=_THREADS)
    if norms:
        operands |= constants(op, "gains", np.concatenate([norm.gains() for norm in norms]))
    return context.dispatch(op.out.name, "training/rope", operands, lambda s: ceil_div(s.tokens * all_heads, _THREADS))


def _attention(context: TrainingContext, op: training.SelfAttention | training.AttentionGradient) -> Dispatches:
    attention, heads = op.attention, op.attention.heads
    operands = _values(context, op) | _heads(heads) | given(cap=attention.cap, scale=attention.scale)
    operands |= given(statistics=context.for_tokens("softmax statistics", 2 * heads.queries))
    # The window is data, so that sliding and full layers share their shaders.
    window = np.array([attention.window or 2**30], np.uint32)
    operands |= given(window=vector_buffer(("window", attention.window), "the window", window, ""))

    def stage(name: str) -> Dispatch:
        count = heads.keys if name == "keys" else heads.queries

        def flops(shape: StepShape) -> float:
            return 2.0 * shape.tokens * shape.tokens / shape.spans * heads.queries * heads.width

        return context.dispatch(
            f"{op.out.name} {name}",
            "training/attention",
            operands | given(stage=name),
            lambda shape: ceil_div(shape.tokens, _ATTENTION_TILE) * count,
            flops,
        )

    return map(stage, ("sums", "outputs") if isinstance(op, training.SelfAttention) else ("sums", "queries", "keys"))
