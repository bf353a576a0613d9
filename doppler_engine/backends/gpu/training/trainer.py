"""Lowers and runs a training graph. Token ids go to the device; losses and the gradient's norm come back."""

import math
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Floats, ceil_div, round_up
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.gpu.lowering.context import Context, Dispatches, Operands, constants, given, need_quads
from doppler_engine.backends.gpu.lowering.lower import embed, normalize, select_outputs
from doppler_engine.backends.gpu.lowering.matmul import plain_matmul
from doppler_engine.backends.gpu.packing import PackedMatrix, Segment, vector_buffer
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.gpu.step_layout import TrainingLayout
from doppler_engine.backends.interface import Trainer
from doppler_engine.backends.training import CLIP_EPS, SLOTS, AdamStep, Batch, Slot, TrainingCapacity
from doppler_engine.config.sections import TiledRuleConfig
from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.lora import Block
from doppler_engine.graph.parts import Axis, Value
from doppler_engine.graph.passes import Fused

_ADVICE = {"tokens": "lower task.batch_size or task.max_seq_len", "outputs": "lower task.loss_chunk"}
_THREADS = 64
_ATTENTION_TILE = 32
_MATMUL_TILE = 16
_TOKENS = 0  # in place of a size: as many as the batch has


class TrainingContext(Context):
    layout: TrainingLayout

    def __init__(self, gpu: Gpu, graph: TrainingGraph, capacity: TrainingCapacity) -> None:
        self.kernels, self.max_binding_bytes = gpu.kernels, gpu.max_binding_bytes
        self.layout = TrainingLayout(capacity.tokens, self.kernels)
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


def lower(context: TrainingContext, op: ops.Op) -> Dispatches:
    alone = Fused(op.out, None, op, None)
    match op:
        case ops.Embed():
            yield from embed(context, op, alone, None)
        case ops.Normalize():
            yield from normalize(context, op, alone)
        case ops.SelectOutputs():
            yield from select_outputs(context, op)
        case ops.Add() | training.Zeros() | training.Scatter():
            yield _elementwise(context, op, given())
        case ops.Gate() | ops.Activate() | training.GateGradient() | training.SoftCapGradient():
            yield _elementwise(context, op, given(function=op.function))
        case training.Shrink():
            yield from _shrink(context, op)
        case training.LoraMatMul():
            yield from _lora_matmul(context, op)
        case training.LoraGradient():
            yield from _lora_gradient(context, op)
        case training.MatMulGradient():
            yield from _matmul_gradient(context, op)
        case training.NormGradient():
            operands = _values(context, op) | constants(op, "gain", op.norm.gains())
            yield _by_rows(context, op, "norm_gradient", operands | given(columns=op.x.width, eps=op.norm.eps))
        case training.CrossEntropy():
            sizes = given(vocabulary=op.out.width, stride=padded(op.out.width), losses=context.losses)
            yield _by_rows(context, op, "cross_entropy", _values(context, op) | sizes)
        case training.Rope() | training.RopeGradient():
            yield _rope(context, op)
        case training.SelfAttention() | training.AttentionGradient():
            yield from _attention(context, op)
        case _:
            raise NotImplementedError(type(op).__name__)


class _Strided(NamedTuple):
    """A strided view of a matrix in a buffer, counted in floats."""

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
    """A matmul with LoRA's thin matrices. The shapes go in a buffer, so that one shader serves them all."""
    sizes = (*out.shape, left.shape[1])
    places = [word for view in (left, right, out) for word in (view.start, *view.strides)]
    words = np.array([*sizes, *places, adds, np.float32(scale).view(np.uint32)], np.uint32)
    job = vector_buffer(("small matmul", words.tobytes()), f"{label} shapes", words, "")
    operands = given(left=left.buffer, right=right.buffer, out=out.buffer, job=job, tile=_MATMUL_TILE)

    def workgroups(shape: StepShape) -> int:
        return ceil_div(sizes[0] or shape.tokens, _MATMUL_TILE) * ceil_div(sizes[1], _MATMUL_TILE)

    return context.dispatch(label, "training/small_matmul", operands, workgroups)


def _shrink(context: TrainingContext, op: training.Shrink) -> Dispatches:
    a = _block(context, "parameters", op.lora.a).transposed
    yield _small_matmul(context, op.out.name, _columns(context, op.out), _columns(context, op.x), a, 1, adds=False)


def _lora_matmul(context: TrainingContext, op: training.LoraMatMul) -> Dispatches:
    yield from plain_matmul(context, ops.MatMul(op.out, op.x, (op.stack,), None), context.most_rows[op.x.axis])
    if op.lora and op.low:
        for part in op.lora.parts:
            out, low = _columns(context, op.out, part.outputs), _columns(context, op.low, part.lows)
            b = _block(context, "parameters", part.b).transposed
            yield _small_matmul(context, f"{op.out.name} update", out, low, b, op.lora.scale, adds=True)


def _lora_gradient(context: TrainingContext, op: training.LoraGradient) -> Dispatches:
    name, scale = op.out.name, op.lora.scale
    for part in op.lora.parts:
        dy, low = _columns(context, op.dy, part.outputs), _columns(context, op.low, part.lows)
        b, db = _block(context, "parameters", part.b), _block(context, "gradients", part.b)
        yield _small_matmul(context, f"{name} B", db, dy.transposed, low, scale, adds=True)
        yield _small_matmul(context, name, _columns(context, op.out, part.lows), dy, b, scale, adds=False)
    da, dlow = _block(context, "gradients", op.lora.a), _columns(context, op.out)
    yield _small_matmul(context, f"{name} A", da, dlow.transposed, _columns(context, op.x), 1, adds=True)


def _matmul_gradient(context: TrainingContext, op: training.MatMulGradient) -> Dispatches:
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


def _values(context: TrainingContext, op: ops.Op) -> Operands:
    """The op's inputs and output, bound under the names of its fields."""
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


def _rope(context: TrainingContext, op: training.Rope | training.RopeGradient) -> Dispatch:
    rotation, norms, all_heads = op.params.rotation, op.params.norms, op.out.width // op.params.heads.width
    table = vector_buffer(rotation, "the RoPE table", rotation.table, "lower task.max_seq_len")
    operands = _values(context, op) | _heads(op.params.heads) | given(rope_table=table, rope_pairs=rotation.pairs)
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


_OPTIMISER_THREADS = 256
_PARAMETERS_PER_THREAD = 16
_STEP = working_buffer("the optimiser's step", 4 * len(AdamStep._fields), "")
_PARTIAL_SQUARES = working_buffer("the gradient's squares", 4 * _OPTIMISER_THREADS, "")


class GpuTrainer(Trainer):
    def __init__(self, gpu: Gpu, graph: TrainingGraph, capacity: TrainingCapacity) -> None:
        self._context = context = TrainingContext(gpu, graph, capacity)
        self._count = graph.parameters.count
        programs: dict[str, list[Dispatch]] = {
            phase: [dispatch for op in ops for dispatch in lower(context, op)] for phase, ops in graph.phases.items()
        }
        self._programs = Programs(gpu, programs | {"update": self._update_program()})
        self.device, self.memory, self.kernel_digests = gpu.info, self._programs.memory, self._programs.kernel_digests

    def _update_program(self) -> list[Dispatch]:
        operands = given(**self._context.slots, step=_STEP, partial_squares=_PARTIAL_SQUARES, count=self._count)
        operands |= given(threads=_OPTIMISER_THREADS, per_thread=_PARAMETERS_PER_THREAD, clip_eps=CLIP_EPS)
        workgroups = ceil_div(self._count, _OPTIMISER_THREADS * _PARAMETERS_PER_THREAD)
        return [
            self._context.dispatch("gradient norm", "training/sum_squares", operands, lambda shape: _OPTIMISER_THREADS),
            self._context.dispatch("AdamW", "training/adamw", operands, lambda shape: workgroups),
        ]

    def losses(self, batch: Batch, learns: bool) -> Floats:
        layout = self._context.layout
        for phase, chunk in batch.phases(learns, self._context.most_rows["outputs"]):
            self._programs.write(layout.buffer, layout.encode(batch, chunk))
            self._programs.run(phase, _shape(len(batch.token_ids), len(batch.outputs[chunk]), len(batch.spans)))
        return self._floats(self._context.losses)[batch.outputs]

    def update(self, step: AdamStep) -> float:
        self._programs.write(_STEP, np.array(step, np.float32))
        self._programs.run("update", _shape(0, 0, 0))
        return math.sqrt(self._floats(_PARTIAL_SQUARES).sum(dtype=np.float64))

    def _floats(self, buffer: BufferSpec) -> Floats:
        return np.frombuffer(self._programs.read(buffer), np.float32, buffer.size // 4)

    def read(self, slot: Slot) -> Floats:
        return self._floats(self._context.slots[slot])

    def write(self, slot: Slot, values: Floats) -> None:
        self._programs.write(self._context.slots[slot], values)

    def close(self) -> None:
        self._programs.close()


def _shape(tokens: int, outputs: int, spans: int) -> StepShape:
    return StepShape(tokens, outputs, spans=spans)
