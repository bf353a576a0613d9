"""Training's buffers, and its matrix multiplications with the frozen weights and with the adapter."""

from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import ceil_div, round_up
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.gpu.lowering.context import Context, Dispatches, given
from doppler_engine.backends.gpu.lowering.matmul import plain_matmul
from doppler_engine.backends.gpu.packing import PackedMatrix, Segment, vector_buffer
from doppler_engine.backends.gpu.programs import Gpu
from doppler_engine.backends.gpu.step_layout import TrainingLayout
from doppler_engine.backends.training import SLOTS, Slot, TrainingCapacity
from doppler_engine.config.sections import TiledRuleConfig
from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.lora import Block
from doppler_engine.graph.parts import Axis, Value

_ADVICE = {"tokens": "lower task.batch_size or task.max_seq_len", "outputs": "lower task.loss_chunk"}


class TrainingContext(Context):
    layout: TrainingLayout

    def __init__(self, gpu: Gpu, graph: TrainingGraph, capacity: TrainingCapacity) -> None:
        self.kernels, self.max_binding_bytes = gpu.kernels, gpu.max_binding_bytes
        self.layout = TrainingLayout(capacity.tokens)
        self.most_rows: dict[Axis, int] = {"tokens": capacity.tokens, "outputs": capacity.outputs}
        self.slots = {
            slot: working_buffer(f"the adapter's {slot}", 4 * graph.parameters.count, "lower task.lora.rank")
            for slot in SLOTS
        }
        self.losses = self.for_tokens("losses", 1)
        self._buffer_numbers = graph.buffers()

    def for_tokens(self, label: str, floats: int) -> BufferSpec:
        return working_buffer(label, 4 * floats * self.most_rows["tokens"], _ADVICE["tokens"])

    def buffer(self, value: Value) -> BufferSpec:
        size = 4 * self.most_rows[value.axis] * padded(value.width)
        return working_buffer(f"activations {self._buffer_numbers[value]}", size, _ADVICE[value.axis])


_TILE = 16
_TOKENS = 0  # in place of a size: as many as the batch has


class _Strided(NamedTuple):
    """A matrix somewhere in a buffer, counted in floats."""

    buffer: BufferSpec
    start: int
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def transposed(self) -> "_Strided":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])


def _columns(context: TrainingContext, value: Value, part: slice = slice(None)) -> _Strided:
    start, stop, _ = part.indices(value.width)
    return _Strided(context.buffer(value), start, (_TOKENS, stop - start), (padded(value.width), 1))


def _block(context: TrainingContext, slot: Slot, block: Block) -> _Strided:
    return _Strided(context.slots[slot], block.start, (block.rows, block.columns), (block.columns, 1))


def _small_matmul(
    context: TrainingContext, label: str, out: _Strided, left: _Strided, right: _Strided, scale: float, adds: bool
) -> Dispatch:
    """Shapes go in a buffer, so that one shader serves them all."""
    sizes = (*out.shape, left.shape[1])
    places = [word for view in (left, right, out) for word in (view.start, *view.strides)]
    words = np.array([*sizes, *places, adds, np.float32(scale).view(np.uint32)], np.uint32)
    job = vector_buffer(("small product", words.tobytes()), f"{label} shapes", words, "")
    operands = given(left=left.buffer, right=right.buffer, out=out.buffer, job=job, tile=_TILE)

    def workgroups(shape: StepShape) -> int:
        return ceil_div(sizes[0] or shape.tokens, _TILE) * ceil_div(sizes[1], _TILE)

    return context.dispatch(label, "training/small_matmul", operands, workgroups)


def shrink(context: TrainingContext, op: training.Shrink) -> Dispatches:
    a = _block(context, "parameters", op.lora.a).transposed
    yield _small_matmul(context, op.out.name, _columns(context, op.out), _columns(context, op.x), a, 1, adds=False)


def project(context: TrainingContext, op: training.LoraMatMul) -> Dispatches:
    yield from plain_matmul(context, ops.MatMul(op.out, op.x, (op.stack,), None), context.most_rows[op.x.axis])
    if op.lora and op.low:
        for part in op.lora.parts:
            out, low = _columns(context, op.out, part.outputs), _columns(context, op.low, part.lows)
            b = _block(context, "parameters", part.b).transposed
            yield _small_matmul(context, f"{op.out.name} update", out, low, b, op.lora.scale, adds=True)


def lora_gradient(context: TrainingContext, op: training.LoraGradient) -> Dispatches:
    name, scale = op.out.name, op.lora.scale
    for part in op.lora.parts:
        dy, low = _columns(context, op.dy, part.outputs), _columns(context, op.low, part.lows)
        b, db = _block(context, "parameters", part.b), _block(context, "gradients", part.b)
        yield _small_matmul(context, f"{name} B", db, dy.transposed, low, scale, adds=True)
        yield _small_matmul(context, name, _columns(context, op.out, part.lows), dy, b, scale, adds=False)
    da, dlow = _block(context, "gradients", op.lora.a), _columns(context, op.out)
    yield _small_matmul(context, f"{name} A", da, dlow.transposed, _columns(context, op.x), 1, adds=True)


def project_gradient(context: TrainingContext, op: training.MatMulGradient) -> Dispatches:
    matrix = PackedMatrix((tuple(part.weight for part in op.stack),), None)
    facts = matrix.facts(1)._replace(inputs=op.dy.width, outputs=op.out.width)
    rule = facts.match(context.kernels.tiled_product, context.most_rows[op.out.axis])
    for segment in matrix.segments(context.max_binding_bytes):
        yield _transposed_matmul(context, op, rule, segment)
    if op.lora and op.dlow:
        out, dlow = _columns(context, op.out), _columns(context, op.dlow)
        a = _block(context, "parameters", op.lora.a)
        yield _small_matmul(context, f"{op.out.name} update", out, dlow, a, 1, adds=True)


def _transposed_matmul(
    context: TrainingContext, op: training.MatMulGradient, rule: TiledRuleConfig, segment: Segment
) -> Dispatch:
    axis = op.out.axis
    # The rule's rows are columns here, which come in quads, and in whole chunks.
    quads = ceil_div(rule.thread_rows, 4)
    columns = round_up(rule.rows, 8 * quads)
    operands = context.values(dy=op.dy, out=op.out) | given(**vars(segment), axis=axis, all_rows=op.dy.width)
    operands |= given(tile_tokens=rule.tokens, tile_columns=columns, depth=rule.depth)
    return context.dispatch(
        op.out.name,
        "training/transposed_matmul",
        operands | given(thread_tokens=rule.thread_tokens, thread_quads=quads),
        lambda shape: ceil_div(shape.rows(axis), rule.tokens) * ceil_div(segment.columns, columns),
        lambda shape: 2.0 * shape.rows(axis) * segment.rows * segment.columns,
    )
