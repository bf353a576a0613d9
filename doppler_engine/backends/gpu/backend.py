"""Weights on the device, and the plan that owns everything else there."""

from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends.capacity import Capacity, Seating, TokenClass
from doppler_engine.backends.gpu.dispatch import Dispatch, StepShape, padded
from doppler_engine.backends.gpu.lowering.context import StepContext, readback_buffer, tier_buffer
from doppler_engine.backends.gpu.lowering.lower import lower
from doppler_engine.backends.gpu.merger import DeviceLogits, GpuMerger
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.gpu.readout import SamplingReadout, ScoringReadout
from doppler_engine.backends.gpu.training.trainer import GpuTrainer
from doppler_engine.backends.gpu.wgpu.adapters import GpuAdapter
from doppler_engine.backends.gpu.wgpu.device import TIMESTAMPS, gpu_errors, read_pages, write_pages
from doppler_engine.backends.gpu.wgpu.step_queue import StepQueue
from doppler_engine.backends.interface import Backend, Observations, Plan, SavedPages, Trainer
from doppler_engine.backends.step import Draws, Step
from doppler_engine.backends.training import TrainingCapacity
from doppler_engine.config.sections import KernelsConfig, WgpuBackendConfig, WgslKernelsConfig
from doppler_engine.errors import refuse
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.graph import Graph
from doppler_engine.tasks.energy.gpu import GpuRelaxation
from doppler_engine.tasks.energy.relaxation import Relaxation, RelaxationSpec

_REMEMBERED_SHAPES = 256


class GpuBackend(Backend):
    def __init__(self, adapter: GpuAdapter, settings: WgpuBackendConfig, kernels: WgslKernelsConfig) -> None:
        self.gpu = Gpu(adapter, settings, kernels)

    def compile(self, graph: Graph, capacity: Capacity, run_ahead: int) -> Plan:
        return GpuPlan(self.gpu, graph, capacity, run_ahead)

    def merger(self, seating: Seating, capacity: Capacity) -> GpuMerger:
        return GpuMerger(seating, capacity, self.gpu)

    def adopt(self, kernels: KernelsConfig | None) -> bool:
        if not isinstance(kernels, WgslKernelsConfig) or kernels.requires != self.gpu.kernels.requires:
            return False
        self.gpu.kernels = kernels
        return True

    def trainer(self, graph: TrainingGraph, capacity: TrainingCapacity) -> Trainer:
        return GpuTrainer(self.gpu, graph, capacity)

    def relaxation(self, spec: RelaxationSpec) -> Relaxation:
        return GpuRelaxation(self.gpu, spec)

    def close(self) -> None:
        self.gpu.close()


class GpuPlan(Plan):
    """Steps with adapters run on programs of their own, over the same buffers, so the others pay nothing."""

    def __init__(self, gpu: Gpu, graph: Graph, capacity: Capacity, run_ahead: int) -> None:
        self._gpu = gpu
        self._device = gpu.device
        self._vocabulary = graph.logits.width
        self._readout = (
            ScoringReadout(self._vocabulary, capacity)
            if capacity.scoring
            else SamplingReadout(self._vocabulary, capacity, gpu.kernels.sampling_slice)
        )
        self._is_traced = capacity.traced
        if capacity.traced and TIMESTAMPS not in self._device.adapter.features:
            raise refuse("diagnostics.trace", f"{self._device.adapter.name} has no timestamp queries")
        self._contexts = {
            token_class: StepContext(graph, token_class, capacity, gpu.kernels, gpu.max_binding_bytes)
            for token_class in capacity.token_classes
        }
        self._logits = graph.logits
        self._paged = [
            (
                capacity.pools.index(tier.window),
                tier_buffer(cache, tier, capacity),
                capacity.page_size * tier.token_bytes(cache.heads, cache.head_dim),
            )
            for cache in graph.caches
            for tier in capacity.tiers(cache.window)
        ]
        self._readback, self._readback_width = readback_buffer(graph, capacity), graph.readback_width
        self.max_in_flight = run_ahead
        self.device = gpu.info
        self._ring: list[Any] = []
        self._submissions: dict[tuple[TokenClass, StepShape, bool, bool], list[Any]] = {}
        self._in_flight: deque[Step] = deque()
        self._queue = StepQueue(self._device, ())
        self._last: tuple[TokenClass, int] = ("prompt", 0)
        self._adapted: Programs[TokenClass] | None = None
        self._adaptation_numbers: dict[bytes, int] = {}
        self._base = Programs(gpu, self._lowered(()))
        self.kernel_digests, self.memory = self._base.kernel_digests, self._base.memory
        try:
            with gpu_errors(f"loading a model that needs {self.memory.device_bytes:,} bytes in all"):
                for _ in range(run_ahead):
                    self._ring.append(self._device.create_readable(self._readout.reports.size + self._readback.size))
                self._queue = self._open_queue()
        except BaseException:
            self.close()
            raise

    def _lowered(self, adaptations: Sequence[Adaptation]) -> dict[TokenClass, list[Dispatch]]:
        return {name: lower(context, self._readout, adaptations) for name, context in self._contexts.items()}

    def _open_queue(self) -> StepQueue:
        if not self._is_traced:
            return self._gpu.open_queue(self._ring)
        from doppler_engine.backends.gpu.wgpu.traced_queue import TracedQueue  # it needs wgpu's private names

        # With adapters, a product is two dispatches.
        return TracedQueue(self._device, self._ring, 2 * max(map(len, self._base.dispatches.values())))

    def __str__(self) -> str:
        lines = []
        for token_class, program in (self._adapted or self._base).dispatches.items():
            lines.append(f"{token_class} tokens:")
            lines += [f"  {dispatch.label}: {dispatch.shader.variant}" for dispatch in program]
        return "\n".join(lines)

    def hold(self, adaptations: Sequence[Adaptation]) -> None:
        self._flush()
        earlier = self._adapted
        self._adapted = Programs(self._gpu, self._lowered(adaptations), self._base) if adaptations else None
        self._adaptation_numbers = {adaptation.digest: number for number, adaptation in enumerate(adaptations)}
        self._submissions.clear()
        whole = self._adapted or self._base
        self.kernel_digests, self.memory = whole.kernel_digests, whole.memory
        if earlier:
            earlier.close()

    def submit(self, step: Step) -> None:
        layout, base = self._contexts[step.token_class].layout, self._base
        with gpu_errors("running a step"):
            words, counts = layout.encode(step, self._adaptation_numbers)
            uploads = chain(self._readout.uploads(step), [(layout.buffer, 0, words)])
            writes = [(base.buffers[spec], offset, data.tobytes()) for spec, offset, data in uploads]
            shape = StepShape._make((*counts, *self._readout.needs(step)))
            copies = [(base.buffers[self._readout.reports], self._readout.reports.size)]
            if self._readback_width:
                copies.append((base.buffers[self._readback], 4 * shape.tokens * self._readback_width))
            self._queue.submit(writes, self._submissions_for(step, shape), copies)
        self._in_flight.append(step)
        self._last = step.token_class, len(step.outputs)

    def _submissions_for(self, step: Step, shape: StepShape) -> list[Any]:
        is_idle = not self._in_flight
        if (key := (step.token_class, shape, is_idle, bool(step.adaptations))) not in self._submissions:
            if len(self._submissions) == _REMEMBERED_SHAPES:
                self._submissions.clear()
            programs = self._adapted if self._adapted and step.adaptations else self._base
            batches = programs.submissions(step.token_class, shape, is_idle)
            self._submissions[key] = [self._queue.prepare(batch) for batch in batches]
        return self._submissions[key]

    def _flush(self) -> None:
        with gpu_errors("running a step"):
            self._queue.flush()

    def collect(self) -> Draws:
        with gpu_errors("reading a step's result"):
            data, step = self._queue.collect(), self._in_flight.popleft()
        readback = np.frombuffer(data, np.float32, offset=self._readout.reports.size)
        self.observations = Observations(
            readback.reshape(len(step.positions), self._readback_width), self._queue.timings()
        )
        return self._readout.read(data, len(step.outputs))

    def read_logits(self) -> Floats:
        self._flush()
        token_class, outputs = self._last
        data = self._base.read(self._contexts[token_class].buffer(self._logits))
        stride = padded(self._vocabulary)
        return np.frombuffer(data, np.float32, outputs * stride).reshape(outputs, stride)[:, : self._vocabulary]

    def logits_in_place(self) -> DeviceLogits:
        self._flush()
        return DeviceLogits(self._base.buffers[self._contexts[self._last[0]].buffer(self._logits)], self._vocabulary)

    def _buffers_of(self, pool: int) -> list[tuple[Any, int]]:
        return [(self._base.buffers[spec], page_bytes) for own, spec, page_bytes in self._paged if own == pool]

    def read_pages(self, pool: int, pages: Ints) -> SavedPages:
        self._flush()
        with gpu_errors("moving a sequence's pages to the host"):
            return [read_pages(self._device, *paged, pages) for paged in self._buffers_of(pool)]

    def write_pages(self, pool: int, pages: Ints, saved: SavedPages) -> None:
        self._flush()
        with gpu_errors("moving a sequence's pages back"):
            for (buffer, page_bytes), rows in zip(self._buffers_of(pool), saved, strict=True):
                write_pages(self._device, buffer, page_bytes, pages, rows)

    def close(self) -> None:
        self._queue.close()
        self._device.settle()
        self._queue = StepQueue(self._device, ())
        self._device.destroy(self._ring)
        self._ring.clear()
        self.hold(())
        self._base.close()
