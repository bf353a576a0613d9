"""The kernels of each op."""

import math
from collections.abc import Sequence

import numpy as np

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.gpu.dispatch import Dispatch
from doppler_engine.backends.gpu.lowering import attention, experts, rowwise
from doppler_engine.backends.gpu.lowering.context import Dispatches, StepContext, constants, given, need_quads
from doppler_engine.backends.gpu.lowering.matmul import matmul
from doppler_engine.backends.gpu.readout import GpuReadout
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.passes import Fused


def lower(context: StepContext, readout: GpuReadout, adaptations: Sequence[Adaptation]) -> list[Dispatch]:
    dispatches = [dispatch for op in context.ops for dispatch in _lower(context, op, readout, adaptations)]
    return dispatches + readout.dispatches(context.layout, context.buffer(context.graph.logits))


def _lower(context: StepContext, fused: Fused, readout: GpuReadout, adaptations: Sequence[Adaptation]) -> Dispatches:
    match op := fused.main:
        case ops.Embed():
            return rowwise.embed(context, op, fused, readout.last_drawn)
        case ops.Normalize():
            return rowwise.normalize(context, op, fused)
        case ops.SelectOutputs():
            return rowwise.select_outputs(context, op)
        case ops.Observe():
            return rowwise.observe(context, op)
        case ops.MatMul():
            return matmul(context, op, fused, adaptations)
        case ops.RopeAndCache():
            return attention.rope_and_cache(context, op)
        case ops.Attention():
            return attention.attend(context, op)
        case ops.TopKRouter():
            return experts.topk_router(context, op)
        case ops.MixExperts():
            return experts.mix(context, op, fused)
        case ops.Convolve():
            return convolve(context, op)
        case ops.DeltaScan():
            return delta_scan(context, op)
        case ops.GatedHeadNorm():
            return gated_head_norm(context, op)
    raise NotImplementedError(f"{type(op).__name__} runs only as part of the op before it")


# Their threads work alone, so small workgroups spread them over more of the chip.
_THREADS = 32


def convolve(context: StepContext, op: ops.Convolve) -> Dispatches:
    channels, _, taps = op.taps.shape
    bias = op.bias.whole() if op.bias else np.zeros(channels, np.float32)
    operands = context.values(x=op.x, out=op.out) | constants(op, "taps", np.vstack([op.taps.whole()[:, 0].T, bias]))
    operands |= given(history=context.state(op.state), threads=_THREADS, channels=channels, tap_count=taps)
    gates = (op.before.start, op.after.start) if op.before and op.after else None
    groups = ceil_div(channels, _THREADS)
    yield context.dispatch(op.out.name, "convolve", operands | given(gates=gates), lambda shape: shape.spans * groups)


def delta_scan(context: StepContext, op: ops.DeltaScan) -> Dispatches:
    heads, key_dim, value_dim = op.state.shape
    need_quads(key_dim)
    operands = context.values(x=op.x, controls=op.strengths, out=op.out) | given(steps_start=op.steps.start)
    operands |= constants(op, "rates", np.stack([np.exp(op.log_rates.whole()), op.step_bias.whole()], axis=1))
    operands |= given(memory=context.state(op.state), threads=_THREADS, eps=ops.UNIT_LENGTH_EPS)
    operands |= given(heads=heads, key_heads=op.key_heads, key_dim=key_dim, value_dim=value_dim)
    groups, size = ceil_div(heads * value_dim, _THREADS), math.prod(op.state.shape)
    yield context.dispatch(
        op.out.name,
        "delta_scan",
        operands,
        lambda shape: shape.spans * groups,
        lambda shape: 12.0 * shape.tokens * size,
    )


def gated_head_norm(context: StepContext, op: ops.GatedHeadNorm) -> Dispatches:
    head_dim = op.norm.gain.shape[0]
    operands = context.values(x=op.x, gate=op.gate, out=op.out) | constants(op, "gain", op.norm.gains())
    heads = op.x.width // head_dim
    operands |= given(heads=heads, head_dim=head_dim, eps=op.norm.eps)
    yield context.dispatch(op.out.name, "gated_head_norm", operands, lambda shape: shape.tokens * heads)
