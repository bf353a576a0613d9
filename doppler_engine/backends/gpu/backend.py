"""Weights on the device, and the plan that owns everything else there."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends import host_memory
from doppler_engine.backends.capacity import Capacity, Seating
from doppler_engine.backends.gpu.cache import TierBuffers, state_buffer, tier_buffers
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, padded
from doppler_engine.backends.gpu.lowering.context import MeasuringContext, StepContext, readback_buffer
from doppler_engine.backends.gpu.lowering.interventions import EditUploads
from doppler_engine.backends.gpu.lowering.lower import lower, lower_op
from doppler_engine.backends.gpu.programs import Gpu, Programs
from doppler_engine.backends.gpu.readout import DeviceLogits, GpuMerger, GpuReadout
from doppler_engine.backends.gpu.trainer import GpuTrainer
from doppler_engine.backends.interface import Backend, Footprint, Observations, Plan, SavedPages, Trainer
from doppler_engine.backends.step import Draws, Step
from doppler_engine.backends.training import TrainingCapacity
from doppler_engine.config.sections import KernelsConfig, WgslKernelsConfig
from doppler_engine.errors import refuse
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.graph import Graph

_REMEMBERED_SHAPES = 256
_STEP = "a step"


class GpuBackend(Backend):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.device, self.is_on_host = gpu, gpu.info, gpu.device.is_software

    def compile(self, graph: Graph, capacity: Capacity, run_ahead: int) -> Plan:
        return GpuPlan(self.gpu, graph, capacity, run_ahead)

    def footprint(self, graph: Graph, capacity: Capacity) -> Footprint:
        gpu, context = self.gpu, MeasuringContext(graph, capacity, self.gpu.target)
        readout = GpuReadout(graph.logits.width, capacity, gpu.kernels.sampling_slice)
        dispatches = (each for op in context.ops for each in lower_op(context, op, readout.last_drawn, ()))
        specs = {*readout.buffers, *(spec for each in dispatches for spec in each.buffers.values())}
        weights = [spec for spec in specs if spec.role == "weights"]
        return Footprint(
            weights=sum(spec.size for spec in weights),
            unloaded_weights=sum(spec.size for spec in weights if spec not in gpu.weights),
            cache=sum(spec.size for spec in specs if spec.role == "cache"),
            working=sum(spec.size for spec in specs if spec.role == "working"),
            oversize=sum(max(0, spec.size - gpu.limits.binding_bytes) for spec in specs),
        )

    def free_bytes(self) -> int | None:
        return host_memory.free_bytes() if self.is_on_host else self.gpu.device.free_bytes()

    def merger(self, seating: Seating, capacity: Capacity) -> GpuMerger:
        return GpuMerger(seating, capacity, self.gpu)

    def adopt(self, kernels: KernelsConfig | None) -> bool:
        if not isinstance(kernels, WgslKernelsConfig) or kernels.requires != self.gpu.kernels.requires:
            return False
        self.gpu.kernels = kernels
        return True

    def trainer(self, graph: TrainingGraph, capacity: TrainingCapacity) -> Trainer:
        return GpuTrainer(self.gpu, graph, capacity)

    def close(self) -> None:
        self.gpu.close()


class GpuPlan(Plan):
    """Steps with adapters run on programs of their own, over the same buffers, so the others pay nothing."""

    def __init__(self, gpu: Gpu, graph: Graph, capacity: Capacity, run_ahead: int) -> None:
        self._gpu = gpu
        self._device = gpu.device
        self._vocabulary = graph.logits.width
        if capacity.traced and not self._device.has_timestamps:
            raise refuse("diagnostics.trace", f"{gpu.info.name} has no timestamp queries")
        self._context = StepContext(graph, capacity, gpu.target)
        self._readout = GpuReadout(graph.logits.width, capacity, gpu.kernels.sampling_slice)
        self._readback = readback_buffer(graph, capacity)
        self._edits = EditUploads(graph, capacity)
        self._tiers = [
            tier for cache in graph.caches for tier in tier_buffers(cache, capacity, gpu.limits.binding_bytes)
        ]
        self._readback_width = graph.readback_width
        self.max_in_flight = run_ahead
        self.device = gpu.info
        self._ring: list[Any] = []
        self._submissions: dict[tuple[StepShape, bool, bool], list[Any]] = {}
        self._in_flight: deque[Step] = deque()
        self._queue = gpu.open_queue(())
        self._last_outputs = 0
        self._adapted: Programs[str] | None = None
        self._adaptation_numbers: dict[bytes, int] = {}
        self._base = Programs(gpu, self._lowered(()))
        self.kernel_digests, self.memory = self._base.kernel_digests, self._base.memory
        try:
            with self._device.errors(f"loading a model that needs {self.memory.device_bytes:,} bytes in all"):
                for _ in range(run_ahead):
                    self._ring.append(self._device.create_readable(self._readout.reports.size + self._readback.size))
                # With adapters, a product is two dispatches.
                self._queue = gpu.open_queue(self._ring, capacity.traced * 2 * len(self._base.dispatches[_STEP]))
        except BaseException:
            self.close()
            raise

    def _lowered(self, adaptations: Sequence[Adaptation]) -> dict[str, list[Dispatch]]:
        return {_STEP: lower(self._context, self._readout, adaptations)}

    def __str__(self) -> str:
        return "\n".join(
            f"{each.label}: {each.shader.variant}" for each in (self._adapted or self._base).dispatches[_STEP]
        )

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
        readout, layout, base = self._readout, self._context.layout, self._base
        with self._device.errors("running a step"):
            words, counts = layout.encode(step, self._adaptation_numbers)
            uploads = chain(readout.uploads(step), self._edits.of(step), [(layout.buffer, 0, words)])
            writes = [(base.buffers[spec], offset, data.tobytes()) for spec, offset, data in uploads]
            shape = StepShape._make((*counts, *readout.needs(step)))
            copies = [(base.buffers[readout.reports], readout.reports.size)]
            if self._readback_width:
                copies.append((base.buffers[self._readback], 4 * shape.tokens * self._readback_width))
            self._queue.submit(writes, self._submissions_for(step, shape), copies)
        self._in_flight.append(step)
        self._last_outputs = len(step.outputs)

    def _submissions_for(self, step: Step, shape: StepShape) -> list[Any]:
        is_idle = not self._in_flight
        if (key := (shape, is_idle, bool(step.adaptations))) not in self._submissions:
            if len(self._submissions) == _REMEMBERED_SHAPES:
                self._submissions.clear()
            programs = self._adapted if self._adapted and step.adaptations else self._base
            batches = programs.submissions(_STEP, shape, is_idle)
            self._submissions[key] = [self._queue.prepare(batch) for batch in batches]
        return self._submissions[key]

    def _flush(self) -> None:
        with self._device.errors("running a step"):
            self._queue.flush()

    def collect(self) -> Draws:
        with self._device.errors("reading a step's result"):
            data, step = self._queue.collect(), self._in_flight.popleft()
        readout = self._readout
        readback = np.frombuffer(data, np.float32, offset=readout.reports.size)
        self.observations = Observations(
            readback.reshape(len(step.positions), self._readback_width), self._queue.timings()
        )
        return readout.read(data, len(step.outputs))

    def read_logits(self) -> Floats:
        self._flush()
        context, outputs = self._context, self._last_outputs
        data = self._base.read(context.buffer(context.graph.logits))
        stride = padded(self._vocabulary)
        return np.frombuffer(data, np.float32, outputs * stride).reshape(outputs, stride)[:, : self._vocabulary]

    def logits_in_place(self) -> DeviceLogits:
        self._flush()
        context = self._context
        return DeviceLogits(self._base.buffers[context.buffer(context.graph.logits)], self._vocabulary)

    def _read_tier(self, tier: TierBuffers, pages: Ints) -> NDArray[Any]:
        buffers = self._base.buffers
        return tier.joined([self._device.read_pages(buffers[part], tier.page_bytes, pages) for part in tier.parts])

    def _write_tier(self, tier: TierBuffers, pages: Ints, saved: NDArray[Any]) -> None:
        for part, rows in zip(tier.parts, tier.split(saved), strict=True):
            self._device.write_pages(self._base.buffers[part], tier.page_bytes, pages, rows)

    def read_pages(self, pool: int, pages: Ints) -> SavedPages:
        self._flush()
        with self._device.errors("moving a sequence's pages to the host"):
            return [self._read_tier(tier, pages) for tier in self._tiers if tier.pool == pool]

    def write_pages(self, pool: int, pages: Ints, saved: SavedPages) -> None:
        self._flush()
        with self._device.errors("moving a sequence's pages back"):
            for tier, rows in zip((tier for tier in self._tiers if tier.pool == pool), saved, strict=True):
                self._write_tier(tier, pages, rows)

    def take_over(self, smaller: Self) -> None:
        smaller._flush()
        before, after = smaller._context.capacity, self._context.capacity

        def copy(source: BufferSpec, target: BufferSpec, parts: list[tuple[int, int, int]]) -> None:
            self._device.copy(smaller._base.buffers[source], self._base.buffers[target], parts)

        with self._device.errors("enlarging the cache"):
            for old, new in zip(smaller._tiers, self._tiers, strict=True):
                pages = np.arange(before.paged_slots[old.pool] // before.page_size)
                if len(old.parts) != len(new.parts):
                    self._write_tier(new, pages, smaller._read_tier(old, pages))
                    continue
                for source, target in zip(old.parts, new.parts, strict=True):
                    copy(source, target, [(0, 0, len(pages) * old.page_bytes)])
            for state in self._context.graph.states:
                size = 4 * math.prod(state.shape)
                moves = [(start * size, to * size, count * size) for start, to, count in before.moved_states(after)]
                copy(state_buffer(state, before), state_buffer(state, after), moves * (size > 0))
            for source, target in self._readout.take_over(smaller._readout):
                copy(source, target, [(0, 0, source.size)])
            self._device.wait()

    def close(self) -> None:
        self._queue.close()
        self._device.settle()
        self._queue = self._gpu.open_queue(())
        self._device.destroy(self._ring)
        self._ring.clear()
        for programs in filter(None, (self._adapted, self._base)):
            programs.close()
        self._submissions.clear()
