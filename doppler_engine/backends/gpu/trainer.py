"""Runs a training graph's phases on a GPU. Token ids go to the device; losses and the gradient's norm come back."""

from dataclasses import replace

import numpy as np

from doppler_engine.arrays import Floats, ceil_div
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, working_buffer
from doppler_engine.backends.gpu.lowering.context import StepContext, Target, given, readback_buffer, slot_buffer
from doppler_engine.backends.gpu.lowering.lower import lower_op
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.interface import Trainer
from doppler_engine.backends.training import (
    NORM_PARTS,
    AdamStep,
    Batch,
    TrainingCapacity,
    losses_of,
    phases,
    without_negative_zeros,
)
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lora import SLOTS, Slot
from doppler_engine.graph.parts import Axis
from doppler_engine.graph.passes import unfused

_THREADS = 64
_ADAM = working_buffer("the optimiser's step", 4 * len(AdamStep._fields), "")
_PARTIAL_SQUARES = working_buffer("the gradient's squares", 4 * NORM_PARTS, "")


class TrainingContext(StepContext):
    """Nothing is fused, since the backward pass reads what fusion would leave out."""

    def __init__(self, graph: Graph, capacity: TrainingCapacity, target: Target) -> None:
        steps = replace(capacity.of_steps(graph), cache_dtype="f16" if target.arithmetic == "bfloat16" else "f32")
        super().__init__(graph, steps, target, unfused)
        self._limits = capacity

    def most_tokens(self, axis: Axis) -> int:
        return self._limits.tokens if axis == "tokens" else self._limits.outputs

    def advice(self, axis: Axis) -> str:
        return "lower task.batch_size or task.max_seq_len" if axis == "tokens" else "lower task.loss_chunk"


class GpuTrainer(Trainer):
    def __init__(self, gpu: Gpu, graph: TrainingGraph, capacity: TrainingCapacity) -> None:
        self._graph = graph.whole
        self._context = context = TrainingContext(graph.whole, capacity, gpu.target)
        lowered = {op.main: list(lower_op(context, op, None, ())) for op in context.ops}
        programs: dict[str, list[Dispatch]] = {
            phase: [dispatch for op in ops for dispatch in lowered[op]] for phase, ops in graph.phases.items()
        }
        count = self._graph.trained_floats
        operands = given(**{slot: slot_buffer(self._graph, slot) for slot in SLOTS}, count=count, threads=_THREADS)
        operands |= given(adam=_ADAM, partial_squares=_PARTIAL_SQUARES, parts=NORM_PARTS)
        programs["norm"] = [
            context.dispatch("norm", "training/sum_squares", operands, lambda _: NORM_PARTS // _THREADS)
        ]
        programs["AdamW"] = [context.dispatch("AdamW", "training/adamw", operands, lambda _: ceil_div(count, _THREADS))]
        self._programs = Programs(gpu, programs)
        self.device, self.memory, self.kernel_digests = gpu.info, self._programs.memory, self._programs.kernel_digests

    def losses(self, batch: Batch, learns: bool) -> Floats:
        layout, capacity = self._context.layout, self._context.capacity
        for phase, step in phases(batch.step(capacity), learns, self._context.most_tokens("outputs")):
            words, counts = layout.encode(step, {})
            self._programs.write(layout.buffer, words)
            self._programs.run(phase, StepShape._make((*counts, False, False, False)))
        readback = self._floats(readback_buffer(self._graph, capacity))
        return losses_of(readback.reshape(-1, self._graph.readback_width)[batch.outputs])

    def update(self, step: AdamStep) -> float:
        self._programs.write(_ADAM, np.array(step, np.float32))
        self._programs.run("norm", StepShape(0, 0))
        norm, clipping = step.norm_and_clipping(self._floats(_PARTIAL_SQUARES))
        self._programs.write(_ADAM, np.array(step._replace(max_norm=clipping), np.float32))
        self._programs.run("AdamW", StepShape(0, 0))
        return norm

    def _floats(self, buffer: BufferSpec) -> Floats:
        return np.frombuffer(self._programs.read(buffer), np.float32, buffer.size // 4)

    def read(self, slot: Slot) -> Floats:
        return without_negative_zeros(self._floats(slot_buffer(self._graph, slot)))

    def write(self, slot: Slot, values: Floats) -> None:
        self._programs.write(slot_buffer(self._graph, slot), values)

    def close(self) -> None:
        self._programs.close()
