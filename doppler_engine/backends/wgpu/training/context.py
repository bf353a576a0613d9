"""The buffers of training."""

from doppler_engine.backends.training import SLOTS, TrainingCapacity
from doppler_engine.backends.wgpu.lowering.context import Context
from doppler_engine.backends.wgpu.program import BufferSpec, padded, working_buffer
from doppler_engine.backends.wgpu.programs import Gpu
from doppler_engine.backends.wgpu.step_layout import TrainingLayout
from doppler_engine.graph.gradients import TrainingGraph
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
