"""The ops of which a workgroup takes one token."""

import numpy as np

from doppler_engine.backends.gpu.dispatch import BufferSpec, padded
from doppler_engine.backends.gpu.lowering.context import Context, Dispatches, StepContext, constants, given
from doppler_engine.backends.gpu.packing import PackedMatrix
from doppler_engine.backends.step import LAST_DRAWN
from doppler_engine.graph import ops
from doppler_engine.graph.passes import Fused


def embed(context: Context, op: ops.Embed, fused: Fused, last_drawn: BufferSpec | None) -> Dispatches:
    """Training draws no tokens, and has no `last_drawn`."""
    mark = LAST_DRAWN if last_drawn and not op.by_position else None
    operands = context.values(out=fused.out) | context.addition(fused.after)
    operands |= given(last_drawn=last_drawn, last_drawn_mark=mark, scale=op.scale, by_position=op.by_position)
    for segment in PackedMatrix(((op.table,),), None).segments(context.max_binding_bytes):
        yield context.dispatch(fused.out.name, "embed", operands | given(**vars(segment)), lambda shape: shape.tokens)


def normalize(context: Context, op: ops.Normalize, fused: Fused) -> Dispatches:
    operands = context.values(x=op.x, out=fused.out) | context.addition(fused.after)
    operands |= constants(op, "gain", op.norm.gains())
    operands |= given(columns=op.x.width, eps=op.norm.eps, axis=op.x.axis, is_layer_norm=op.norm.bias is not None)
    if op.norm.bias:
        operands |= constants(op, "bias", op.norm.bias.whole())
    yield context.dispatch(fused.out.name, "normalize", operands, lambda shape: shape.rows(op.x.axis))


def select_outputs(context: Context, op: ops.SelectOutputs) -> Dispatches:
    operands = context.values(x=op.x, out=op.out) | given(columns=op.x.width)
    yield context.dispatch(op.out.name, "select_outputs", operands, lambda shape: shape.outputs)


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
