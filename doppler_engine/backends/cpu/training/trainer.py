"""Interprets a training graph in NumPy. BLAS sees the same bands of a matrix whatever the number of threads."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div
from doppler_engine.artifacts.tensor import row_ranges
from doppler_engine.backends.capacity import first_visible
from doppler_engine.backends.cpu import rowwise
from doppler_engine.backends.cpu.kernel_set import Values, weight_stacks
from doppler_engine.backends.cpu.numpy.kernel_set import NumpyKernelSet
from doppler_engine.backends.cpu.numpy.matmul import Matrix, bands
from doppler_engine.backends.cpu.rowwise import RopeAngles, soft_cap
from doppler_engine.backends.host_memory import memory_errors
from doppler_engine.backends.interface import DeviceInfo, Memory, Trainer
from doppler_engine.backends.training import CLIP_EPS, SLOTS, AdamStep, Batch, Slot, TrainingCapacity
from doppler_engine.graph import ops
from doppler_engine.graph import training_ops as training
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.parts import Activation, Norm, SoftCap, Stack, Value, stacked_bias
from doppler_engine.graph.training_ops import AttentionParams, Heads, RopeParams


class _TrainingFrame(Values):
    """A batch, and its activations so far."""

    def __init__(self, batch: Batch, buffers: dict[Value, int]) -> None:
        super().__init__(buffers)
        self.batch = batch
        self.chunk = slice(0)
        self.angles = RopeAngles(batch.positions)
        self.losses = np.empty(len(batch.outputs), np.float32)

    def zeros(self, value: Value) -> Floats:
        return np.zeros((len(self.batch.positions), value.width), np.float32)


class CpuTrainer(Trainer):
    def __init__(
        self, graph: TrainingGraph, capacity: TrainingCapacity, kernels: NumpyKernelSet, device: DeviceInfo
    ) -> None:
        self._graph, self._capacity, self._kernels, self._workers = graph, capacity, kernels, kernels.workers
        self._buffers = graph.buffers()
        self._slots = {slot: np.zeros(graph.parameters.count, np.float32) for slot in SLOTS}
        forward = graph.phases["forward"] + graph.phases["loss"]
        weight_bytes = sum(kernels.matrix(stack).rows.nbytes for stack in weight_stacks(forward))
        self.device, self.memory = device, Memory(weight_bytes, 0, None, weight_bytes)

    @memory_errors("a batch; lower task.batch_size or task.loss_chunk")
    def losses(self, batch: Batch, learns: bool) -> Floats:
        frame = _TrainingFrame(batch, self._buffers)
        with self._workers.blas_lock, self._workers.single_threaded_blas(), np.errstate(all="ignore"):
            for phase, frame.chunk in batch.phases(learns, self._capacity.outputs):
                for op in self._graph.phases[phase]:
                    frame[op.out] = self._compute(op, frame)
        return frame.losses

    def update(self, step: AdamStep) -> float:
        parameters, gradients, means, squares = (self._slots[slot] for slot in SLOTS)
        with np.errstate(all="ignore"):
            gradients *= step.gradient_scale
            norm = math.sqrt(np.square(gradients).sum(dtype=np.float64))
            if step.max_norm:
                gradients *= min(1.0, step.max_norm / (norm + CLIP_EPS))
            means += (gradients - means) * step.mean_rate
            squares += (gradients * gradients - squares) * step.square_rate
            parameters *= step.kept
            parameters -= step.step_size * means / (np.sqrt(squares) * step.root_scale + step.eps)
        gradients[:] = 0
        return norm

    def read(self, slot: Slot) -> Floats:
        return self._slots[slot].copy()

    def write(self, slot: Slot, values: Floats) -> None:
        self._slots[slot][:] = values

    def close(self) -> None:
        self._slots.clear()

    def _compute(self, op: ops.Op, frame: _TrainingFrame) -> Floats:
        batch, block = frame.batch, self._kernels.settings.tile_tokens
        match op:
            case ops.Embed():
                return np.asarray(self._kernels.matrix((op.table,)).rows[batch.token_ids] * op.scale)
            case ops.Normalize():
                return rowwise.normalizer(op.norm)(frame[op.x])
            case ops.Add():
                return frame[op.residual] + frame[op.x]
            case ops.Gate():
                return self._kernels.by_tokens(op, lambda x: rowwise.gate(x, op.function), frame[op.x])
            case ops.Activate():
                return rowwise.activate(frame[op.x], op.function)
            case ops.SelectOutputs():
                return frame[op.x][batch.outputs[frame.chunk]]
            case training.Shrink():
                return frame[op.x] @ op.lora.a.within(self._slots["parameters"]).T
            case training.LoraMatMul():
                return self._lora_matmul(op, frame)
            case training.Rope():
                return _rope(frame[op.x], op.params, frame.angles)
            case training.SelfAttention():
                return self._by_examples(op, frame, partial(_attend, op.attention, block))
            case training.CrossEntropy():
                targets = batch.targets[frame.chunk]
                frame.losses[frame.chunk], slopes = _cross_entropy(frame[op.logits], targets)
                return slopes
            case training.Zeros():
                return frame.zeros(op.out)
            case training.Scatter():
                frame[op.out][batch.outputs[frame.chunk]] = frame[op.dy]
                return frame[op.out]
            case training.LoraGradient():
                return self._lora_gradient(op, frame)
            case training.MatMulGradient():
                return self._matmul_gradient(op, frame)
            case training.NormGradient():
                return _norm_gradient(frame[op.dy], frame[op.x], op.norm)
            case training.RopeGradient():
                return _rope_gradient(frame[op.dy], frame[op.x], op.params, frame.angles)
            case training.AttentionGradient():
                return self._by_examples(op, frame, partial(_attend_gradient, op.attention, block))
            case training.GateGradient():
                gradient = partial(_gate_gradient, function=op.function)
                return self._kernels.by_tokens(op, gradient, frame[op.dy], frame[op.x])
            case training.SoftCapGradient():
                return _softcap_gradient(frame[op.dy], frame[op.y], op.function)
        raise NotImplementedError(type(op).__name__)

    def _by_examples(self, op: ops.Op, frame: _TrainingFrame, compute: Callable[..., None]) -> Floats:
        """Runs `compute` on each example, with its rows of the op's inputs and then of the output."""
        arrays = [*(frame[value] for value in op.inputs), frame.zeros(op.out)]
        self._workers.each(frame.batch.spans, lambda span: compute(*(rows[slice(*span)] for rows in arrays)))
        return arrays[-1]

    def _matrix(self, stack: Stack) -> Matrix:
        return self._kernels.matrix(tuple(part.weight for part in stack))

    def _times(self, x: Floats, right: Floats) -> Floats:
        width = right.shape[1]
        out = np.empty((len(x), width), np.float32)

        def work(band: slice) -> None:
            np.matmul(x, right[:, band], out=out[:, band])

        self._workers.each(bands(width, ceil_div(width, self._kernels.settings.tile_rows)), work)
        return out

    def _lora_matmul(self, op: training.LoraMatMul, frame: _TrainingFrame) -> Floats:
        y = self._times(frame[op.x], self._matrix(op.stack).rows.T)
        if (bias := stacked_bias((op.stack,))) is not None:
            y += bias
        if op.lora and op.low:
            low = frame[op.low] * op.lora.scale
            for part in op.lora.parts:
                y[:, part.outputs] += low[:, part.lows] @ part.b.within(self._slots["parameters"]).T
        return y

    def _lora_gradient(self, op: training.LoraGradient, frame: _TrainingFrame) -> Floats:
        parameters, gradients = self._slots["parameters"], self._slots["gradients"]
        dy, low, dlow = frame[op.dy], frame[op.low] * op.lora.scale, frame.zeros(op.out)
        for part in op.lora.parts:
            part.b.within(gradients)[...] += dy[:, part.outputs].T @ low[:, part.lows]
            dlow[:, part.lows] = dy[:, part.outputs] @ part.b.within(parameters) * op.lora.scale
        op.lora.a.within(gradients)[...] += dlow.T @ frame[op.x]
        return dlow

    def _matmul_gradient(self, op: training.MatMulGradient, frame: _TrainingFrame) -> Floats:
        dx = self._times(frame[op.dy], self._matrix(op.stack).rows)
        if op.lora and op.dlow:
            dx += frame[op.dlow] @ op.lora.a.within(self._slots["parameters"])
        return dx


def _norm_gradient(dy: Floats, x: Floats, norm: Norm) -> Floats:
    inverse = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.eps)
    gained = dy * norm.gains()
    return np.asarray((gained - x * ((gained * x).mean(axis=-1, keepdims=True) * inverse * inverse)) * inverse)


def _normed_heads(x: Floats, heads: Heads) -> list[Floats]:
    """Views of the queries and the keys, as [token, head, element]."""
    return np.split(x.reshape(len(x), -1, heads.width), [heads.queries, -heads.keys], axis=1)[:2]


def _rotate(x: Floats, params: RopeParams, angles: RopeAngles, backwards: bool) -> None:
    heads = x.reshape(len(x), -1, params.heads.width)[:, : -params.heads.keys]
    heads[...] = angles.rotate(heads, params.rotation, slice(None), backwards=backwards)


def _rope(x: Floats, params: RopeParams, angles: RopeAngles) -> Floats:
    out = x.copy()
    for norm, part in zip(params.norms or (), _normed_heads(out, params.heads), strict=False):
        part[...] = rowwise.normalizer(norm)(part)
    _rotate(out, params, angles, backwards=False)
    return out


def _rope_gradient(dy: Floats, x: Floats, params: RopeParams, angles: RopeAngles) -> Floats:
    _rotate(out := dy.copy(), params, angles, backwards=True)
    parts = zip(params.norms or (), _normed_heads(out, params.heads), _normed_heads(x, params.heads), strict=False)
    for norm, part, before in parts:
        part[...] = _norm_gradient(part, before, norm)
    return out


def _gate_gradient(dy: Floats, x: Floats, function: Activation) -> Floats:
    gate, up = np.split(x, 2, axis=1)
    return np.hstack([dy * up * rowwise.activation_slope(gate, function), dy * rowwise.activate(gate, function)])


def _softcap_gradient(dy: Floats, y: Floats, function: SoftCap) -> Floats:
    return np.asarray(dy * (function.scale * (1 - (y / function.cap) ** 2 if function.cap else 1)))


def _cross_entropy(logits: Floats, targets: Ints) -> tuple[Floats, Floats]:
    """The losses, and the gradient of their sum."""
    wanted = np.arange(len(logits)), targets
    shares = logits - logits.max(axis=1, keepdims=True)
    gaps = shares[wanted]
    sums = np.exp(shares, out=shares).sum(axis=1)
    shares /= sums[:, None]
    shares[wanted] -= 1
    return np.log(sums) - gaps, shares


def _attend(attention: AttentionParams, block: int, x: Floats, out: Floats) -> None:
    queries, keys, values = _parts(x, attention.heads)
    for own, seen, weights, _ in _blocks(queries, keys, attention, block):
        _grouped(out, attention.heads)[:, :, own] = weights @ values[:, :, seen]


def _attend_gradient(attention: AttentionParams, block: int, dy: Floats, x: Floats, y: Floats, out: Floats) -> None:
    """Accumulates the gradients of queries, keys and values in `out`, which must start as zeros."""
    heads = attention.heads
    (queries, keys, values), (d_queries, d_keys, d_values) = _parts(x, heads), _parts(out, heads)
    mean_slopes = _grouped(dy * y, heads).sum(axis=-1, keepdims=True)
    dy = _grouped(dy, heads)
    for own, seen, weights, scores in _blocks(queries, keys, attention, block):
        slopes = weights * (dy[:, :, own] @ values[:, :, seen].mT - mean_slopes[:, :, own]) * attention.scale
        if attention.cap:
            slopes *= 1 - (scores / attention.cap) ** 2
        d_queries[:, :, own] = slopes @ keys[:, :, seen]
        d_keys[:, :, seen] += (slopes.mT @ queries[:, :, own]).sum(axis=1, keepdims=True)
        d_values[:, :, seen] += (weights.mT @ dy[:, :, own]).sum(axis=1, keepdims=True)


def _grouped(rows: Floats, heads: Heads) -> Floats:
    """A view as [key head, head of its group, token, element]."""
    return rows.reshape(len(rows), heads.keys, -1, heads.width).transpose(1, 2, 0, 3)


def _parts(x: Floats, heads: Heads) -> list[Floats]:
    edges = [heads.queries * heads.width, (heads.queries + heads.keys) * heads.width]
    return [_grouped(part, heads) for part in np.split(x, edges, axis=1)]


def _blocks(
    queries: Floats, keys: Floats, attention: AttentionParams, block: int
) -> Iterator[tuple[slice, slice, Floats, Floats]]:
    """Each block's queries, the keys that they see, the softmax's weights, and the scores."""
    for start, stop in row_ranges(0, queries.shape[2], block):
        own, seen = slice(start, stop), slice(first_visible(start, attention.window), stop)
        scores = (queries[:, :, own] * attention.scale) @ keys[:, :, seen].mT
        if attention.cap:
            scores = soft_cap(scores, attention.cap)
        ages = np.arange(start, stop)[:, None] - np.arange(seen.start, stop)
        weights = np.where((ages >= 0) & (ages < (attention.window or stop)), scores, -np.inf)
        weights = np.exp(weights - weights.max(axis=-1, keepdims=True))
        yield own, seen, weights / weights.sum(axis=-1, keepdims=True), scores
