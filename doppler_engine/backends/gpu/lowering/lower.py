"""Lowering a graph's ops to dispatches. Matrix multiplication and attention have modules of their own."""

import math
from collections.abc import Sequence

import numpy as np

from doppler_engine.arrays import ceil_div
from doppler_engine.backends import arithmetic
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, padded
from doppler_engine.backends.gpu.lowering import attention, gradients
from doppler_engine.backends.gpu.lowering.context import Dispatches, StepContext, constants, given, need_quads
from doppler_engine.backends.gpu.lowering.interventions import intervene
from doppler_engine.backends.gpu.lowering.matmul import matmul, norm_operands
from doppler_engine.backends.gpu.packing import PackedMatrix, vector_buffer
from doppler_engine.backends.gpu.readout import GpuReadout
from doppler_engine.backends.step import LAST_DRAWN
from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.passes import Fused

# The threads of a recurrent op are independent, so small workgroups spread them over more of the chip.
_SCAN_THREADS = 32
_PERMUTE_THREADS = 128
_STRETCH = 2048  # of a row, for a workgroup of an elementwise op
_COPY_THREADS = 256
_SOURCE_SHIFT = 30  # a place of a concatenation has its source in the bits from here up


def lower(context: StepContext, readout: GpuReadout, adaptations: Sequence[Adaptation]) -> list[Dispatch]:
    dispatches = [dispatch for op in context.ops for dispatch in lower_op(context, op, readout.last_drawn, adaptations)]
    return dispatches + readout.dispatches(context.layout, context.buffer(context.graph.logits))


def lower_op(
    context: StepContext, fused: Fused, last_drawn: BufferSpec | None, adaptations: Sequence[Adaptation]
) -> Dispatches:
    """The GPU's table of ops, for inference and training alike. `last_drawn` is None where no token is drawn."""
    match op := fused.main:
        case ops.Embed():
            return embed(context, op, fused, last_drawn)
        case ops.Normalize():
            return normalize(context, op, fused)
        case ops.SelectOutputs():
            return select_outputs(context, op)
        case ops.Observe():
            return observe(context, op)
        case ops.Intervene():
            return intervene(context, op)
        case ops.MatMul():
            return matmul(context, op, fused, adaptations)
        case ops.Permute():
            return permute(context, op)
        case ops.Add():
            return elementwise(context, op, scale=op.scale)
        case (
            ops.Gate()
            | ops.Activate()
            | training.GateGradient()
            | training.ActivationGradient()
            | training.SoftCapGradient()
        ):
            return elementwise(context, op, function=op.function)
        case ops.Multiply():
            return elementwise(context, op, is_one_factor=op.factors.width == 1)
        case ops.Concatenate():
            return concatenate(context, op)
        case ops.RopeAndCache():
            return attention.rope_and_cache(context, op)
        case ops.Attention():
            return attention.attend(context, op)
        case ops.TopKRouter():
            return topk_router(context, op)
        case ops.MixExperts():
            return mix_experts(context, op, fused)
        case ops.Convolve():
            return convolve(context, op)
        case ops.DeltaScan():
            return delta_scan(context, op)
        case ops.SelectiveScan():
            return selective_scan(context, op)
        case ops.GatedHeadNorm():
            return gated_head_norm(context, op)
        case training.LoraOp():
            return gradients.lora_products(context, op)
        case training.CrossEntropy():
            return gradients.cross_entropy(context, op)
        case training.Zeros() | training.Scatter():
            return elementwise(context, op)
        case training.MatMulGradient():
            return gradients.matmul_gradient(context, op)
        case training.NormGradient():
            return gradients.norm_gradient(context, op)
        case training.RopeGradient():
            return gradients.rope_gradient(context, op)
        case training.AttentionGradient():
            return gradients.attention_gradient(context, op)
    raise NotImplementedError(type(op).__name__)


def elementwise(context: StepContext, op: ops.Op, **settings: object) -> Dispatches:
    values = context.values_of(op)
    # It takes an element at a time of the narrower of its result and its first input.
    part = min((*op.inputs[:1], op.out), key=lambda value: value.width)
    operands = values | given(**settings, kind=type(op).__name__, stretch=_STRETCH)
    operands |= given(inputs=tuple(name for name in values.buffers if name != "out"))
    operands |= given(width=part.width, axis=part.axis, depth=part.depth)
    groups = part.depth * ceil_div(part.width, _STRETCH)
    yield context.dispatch(op.out.name, "elementwise", operands, lambda shape: shape.rows(part.axis) * groups)


def concatenate(context: StepContext, op: ops.Concatenate) -> Dispatches:
    places = []
    for source, start, width in op.pieces:
        if source is None:
            places.append(np.full(width, len(op.sources) << _SOURCE_SHIFT))
        else:
            row, column = np.divmod(np.arange(start, start + width), own := op.sources[source].width)
            places.append((source << _SOURCE_SHIFT) + row * padded(own) + column)
    words = np.concatenate(places).astype(np.uint32)
    operands = context.values_of(op) | given(places=vector_buffer((op, "places"), f"{op.out.name} places", words, ""))
    operands |= given(sources=tuple(zip("xyz", (each.depth * padded(each.width) for each in op.sources), strict=False)))
    operands |= given(width=op.out.width, depth=op.out.depth, source_shift=_SOURCE_SHIFT, threads=_COPY_THREADS)
    groups = ceil_div(len(words), _COPY_THREADS)
    yield context.dispatch(op.out.name, "concatenate", operands, lambda shape: shape.tokens * groups)


def convolve(context: StepContext, op: ops.Convolve) -> Dispatches:
    channels, _, taps = op.taps.shape
    bias = op.bias.whole() if op.bias else np.zeros(channels, np.float32)
    operands = context.values(x=op.x, out=op.out) | constants(op, "taps", np.vstack([op.taps.whole()[:, 0].T, bias]))
    operands |= given(history=context.state(op.state), threads=_SCAN_THREADS, channels=channels, tap_count=taps)
    gates = (op.before.start, op.after.start) if op.before and op.after else None
    groups = ceil_div(channels, _SCAN_THREADS)
    yield context.dispatch(op.out.name, "convolve", operands | given(gates=gates), lambda shape: shape.spans * groups)


def delta_scan(context: StepContext, op: ops.DeltaScan) -> Dispatches:
    heads, key_dim, value_dim = op.state.shape
    need_quads(key_dim)
    operands = context.values(x=op.x, controls=op.strengths, out=op.out) | given(steps_start=op.steps.start)
    operands |= constants(op, "rates", np.stack([arithmetic.exp(op.log_rates.whole()), op.step_bias.whole()], axis=1))
    operands |= given(memory=context.state(op.state), threads=_SCAN_THREADS, eps=ops.UNIT_LENGTH_EPS)
    operands |= given(heads=heads, key_heads=op.key_heads, key_dim=key_dim, value_dim=value_dim)
    groups, size = ceil_div(heads * value_dim, _SCAN_THREADS), math.prod(op.state.shape)
    yield context.dispatch(
        op.out.name,
        "delta_scan",
        operands,
        lambda shape: shape.spans * groups,
        lambda shape: 12.0 * shape.tokens * size,
    )


def selective_scan(context: StepContext, op: ops.SelectiveScan) -> Dispatches:
    heads, size, head_dim = op.state.shape
    need_quads(size)
    need_quads(head_dim)
    rates = [arithmetic.exp(op.log_rates.whole()), op.step_bias.whole(), op.skips.whole(), np.zeros(heads, np.float32)]
    operands = context.values_of(op) | constants(op, "rates", np.stack(rates, axis=1))
    operands |= given(memory=context.state(op.state), threads=_SCAN_THREADS, heads=heads, size=size, head_dim=head_dim)
    groups = ceil_div(op.out.width, _SCAN_THREADS)
    yield context.dispatch(
        op.out.name,
        "selective_scan",
        operands,
        lambda shape: shape.spans * groups,
        lambda shape: 5.0 * shape.tokens * op.out.width * size,
    )


def gated_head_norm(context: StepContext, op: ops.GatedHeadNorm) -> Dispatches:
    head_dim = op.norm.gain.shape[0]
    operands = context.values(x=op.x, gate=op.gate, out=op.out) | constants(op, "gain", op.norm.gains())
    heads = op.x.width // head_dim
    operands |= given(heads=heads, head_dim=head_dim, eps=op.norm.eps)
    yield context.dispatch(op.out.name, "gated_head_norm", operands, lambda shape: shape.tokens * heads)


def embed(context: StepContext, op: ops.Embed, fused: Fused, last_drawn: BufferSpec | None) -> Dispatches:
    mark = LAST_DRAWN if last_drawn and not op.by_position else None
    operands = context.values(out=fused.out) | context.addition(fused.after)
    operands |= given(last_drawn=last_drawn, last_drawn_mark=mark, scale=op.scale, by_position=op.by_position)
    for segment in PackedMatrix(((op.table,),), None).segments(context.max_binding_bytes):
        yield context.dispatch(fused.out.name, "embed", operands | given(**vars(segment)), lambda shape: shape.tokens)


def normalize(context: StepContext, op: ops.Normalize, fused: Fused) -> Dispatches:
    operands = norm_operands(context, op) | context.values(out=fused.out) | context.addition(fused.after)
    yield context.dispatch(fused.out.name, "normalize", operands, lambda shape: shape.rows(op.x.axis) * op.x.depth)


def select_outputs(context: StepContext, op: ops.SelectOutputs) -> Dispatches:
    operands = context.values(x=op.x, out=op.out) | given(columns=op.x.width)
    yield context.dispatch(op.out.name, "select_outputs", operands, lambda shape: shape.outputs)


def permute(context: StepContext, op: ops.Permute) -> Dispatches:
    order = vector_buffer((op, "order"), f"{op.out.name} order", op.order.astype(np.uint32), "")
    operands = context.values_of(op) | given(order=order, columns=op.x.width, axis=op.x.axis, threads=_PERMUTE_THREADS)
    groups = ceil_div(op.x.width, _PERMUTE_THREADS)
    yield context.dispatch(op.out.name, "permute", operands, lambda shape: shape.rows(op.x.axis) * groups)


def observe(context: StepContext, op: ops.Observe) -> Dispatches:
    operands = context.values(x=op.x) | given(axis=op.x.axis)
    if isinstance(op, ops.Record):
        row, column = np.divmod(op.elements, op.x.width)
        if op.x in context.column_orders:
            column = np.argsort(context.column_orders[op.x])[column]
        operands |= context.readback(op, *(row * padded(op.x.width) + column).tolist())
        kernel, operands = "record", operands | given(depth=op.x.depth, count=len(op.elements))
    else:
        kernel, operands = "check_finite", operands | context.readback(op) | given(columns=op.x.width)
    yield context.dispatch(op.out.name, kernel, operands, lambda shape: shape.rows(op.x.axis))


def topk_router(context: StepContext, op: ops.TopKRouter) -> Dispatches:
    operands = context.values(logits=op.logits, out=op.out) | context.readback(op)
    operands |= given(experts=op.logits.width, chosen=op.out.width // 2, normalize=op.normalize)
    operands |= given(groups=op.sigmoid and op.sigmoid.groups, has_scales=bool(op.scales), sum_eps=ops.SIGMOID_SUM_EPS)
    if op.sigmoid:
        operands |= constants(op, "bias", op.sigmoid.bias.whole()) | given(chosen_groups=op.sigmoid.chosen_groups)
    if op.scales:
        operands |= constants(op, "scales", op.scales.whole())
    yield context.dispatch(op.out.name, "topk_router", operands, lambda shape: shape.tokens)


def mix_experts(context: StepContext, op: ops.MixExperts, fused: Fused) -> Dispatches:
    operands = context.values(x=op.x, choices=op.choices, out=fused.out) | context.addition(fused.after)
    operands |= given(columns=op.x.width, chosen=op.x.depth)
    yield context.dispatch(fused.out.name, "mix_experts", operands, lambda shape: shape.tokens)
