"""Runs a training graph. Only token ids go to the device, and only losses and the gradient's norm come back."""

import math

import numpy as np

from doppler_engine.arrays import Floats, ceil_div
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, working_buffer
from doppler_engine.backends.gpu.lowering.context import given
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.gpu.training.lower import TrainingContext, lower
from doppler_engine.backends.interface import Trainer
from doppler_engine.backends.training import CLIP_EPS, AdamStep, Batch, Slot, TrainingCapacity
from doppler_engine.graph.gradients import TrainingGraph

_THREADS = 256
_PARAMETERS_PER_THREAD = 16
_STEP = working_buffer("the optimiser's step", 4 * len(AdamStep._fields), "")
_PARTIAL_SQUARES = working_buffer("the gradient's squares", 4 * _THREADS, "")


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
        operands |= given(threads=_THREADS, per_thread=_PARAMETERS_PER_THREAD, clip_eps=CLIP_EPS)
        workgroups = ceil_div(self._count, _THREADS * _PARAMETERS_PER_THREAD)
        return [
            self._context.dispatch("gradient norm", "training/sum_squares", operands, lambda shape: _THREADS),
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
    return StepShape(tokens, outputs, 0, 0, spans, False, False, False)
