"""Weights on the device, and the plan that owns everything else there."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from doppler_engine.arrays import Floats, Ints, ceil_div
from doppler_engine.backends.capacity import Capacity, TokenClass
from doppler_engine.backends.interface import Backend, DeviceInfo, Memory, Observations, Plan, SavedPages
from doppler_engine.backends.step import Draws, Step
from doppler_engine.backends.wgpu import migration
from doppler_engine.backends.wgpu.adapters import Adapter
from doppler_engine.backends.wgpu.device import TIMESTAMPS, gpu_errors, open_device
from doppler_engine.backends.wgpu.lowering.context import Context, ledger_buffer, tier_buffer
from doppler_engine.backends.wgpu.lowering.lower import lower
from doppler_engine.backends.wgpu.program import BufferSpec, Dispatch, StepShape, padded
from doppler_engine.backends.wgpu.readout import Scoring
from doppler_engine.backends.wgpu.sampling import Sampling
from doppler_engine.backends.wgpu.step_queue import Command, StepQueue
from doppler_engine.config import views
from doppler_engine.errors import ConfigError, Fault, refuse
from doppler_engine.graph.graph import Graph

_REMEMBERED_SHAPES = 256
# An idle device gets this many dispatches early, and works on them while the rest are encoded.
_HEAD_STARTS = (24, 96)


class WgpuBackend(Backend):
    def __init__(self, adapter: Adapter, settings: views.WgpuBackend, kernels: views.WgslKernels) -> None:
        self.settings = settings
        self.kernels = kernels
        self.device = open_device(adapter, frozenset(kernels.requires))
        self.max_binding_bytes = _capped(adapter.max_binding_bytes, settings.max_binding_bytes)
        self.max_workgroups = _capped(
            self.device.limits["max-compute-workgroups-per-dimension"], settings.max_workgroups
        )
        self.weights: dict[BufferSpec, Any] = {}

    def compile(self, graph: Graph, capacity: Capacity, run_ahead: int) -> Plan:
        return WgpuPlan(self, graph, capacity, run_ahead)

    def close(self) -> None:
        self.device.destroy(self.weights.values())
        self.weights.clear()
        self.device.wait()


class WgpuPlan(Plan):
    def __init__(self, backend: WgpuBackend, graph: Graph, capacity: Capacity, run_ahead: int) -> None:
        self._backend = backend
        self._device = backend.device
        self._vocabulary = graph.logits.width
        self._readout = (
            Scoring(self._vocabulary, capacity)
            if capacity.scoring
            else Sampling(self._vocabulary, capacity, backend.kernels.sampling_slice)
        )
        self._is_traced = capacity.traced
        if capacity.traced and TIMESTAMPS not in self._device.adapter.features:
            raise refuse("diagnostics.trace", f"{self._device.adapter.name} has no timestamp queries")
        self._contexts = {
            token_class: Context(graph, token_class, capacity, backend.kernels, backend.max_binding_bytes)
            for token_class in capacity.token_classes
        }
        self._programs = {name: lower(context, self._readout) for name, context in self._contexts.items()}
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
        self._ledger, self._ledger_width = ledger_buffer(graph, capacity), graph.ledger_width
        dispatches = [dispatch for program in self._programs.values() for dispatch in program]
        specs = list(dict.fromkeys(spec for dispatch in dispatches for spec in dispatch.buffers.values()))
        self._refuse_excess(dispatches, specs)

        self.max_in_flight = run_ahead
        self.device = DeviceInfo(self._device.adapter.model, self._device.adapter.driver)
        self.kernel_digests = {dispatch.shader.variant: dispatch.shader.sha256 for dispatch in dispatches}
        self.memory = _memory(specs, dispatches)
        self._buffers: dict[BufferSpec, Any] = {}
        self._owned: list[Any] = []
        self._bound: dict[TokenClass, list[tuple[Dispatch, Any, Any]]] = {}
        self._submissions: dict[tuple[TokenClass, StepShape, bool], list[Any]] = {}
        self._in_flight: deque[Step] = deque()
        self._queue = StepQueue(self._device, ())
        self._last: tuple[TokenClass, int] = ("prompt", 0)
        try:
            with gpu_errors("compiling the kernels"):
                self._device.compile_all(dispatch.shader for dispatch in dispatches)
            with gpu_errors(f"loading a model that needs {self.memory.device_bytes:,} bytes with its cache"):
                self._materialise(specs)
        except BaseException:
            self.close()
            raise

    def _refuse_excess(self, dispatches: list[Dispatch], specs: list[BufferSpec]) -> None:
        limits, most_bytes = self._device.limits, self._backend.max_binding_bytes
        most_threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        most_shared = limits["max-compute-workgroup-storage-size"]
        faults = {
            spec.advice: Fault(
                "backend", f"{spec.label} needs {spec.size:,} bytes, but a buffer holds {most_bytes:,}; {spec.advice}"
            )
            for spec in specs
            if spec.size > most_bytes
        }
        for shader in (dispatch.shader for dispatch in dispatches):
            if shader.threads > most_threads or shader.workgroup_bytes > most_shared:
                faults[shader.kernel] = Fault(
                    "kernels",
                    f"{shader.kernel} needs {shader.threads} threads and {shader.workgroup_bytes:,} bytes of workgroup "
                    f"memory, but the device has {most_threads} and {most_shared:,}; "
                    "use smaller tiles or kernels=portable",
                )
        if faults:
            raise ConfigError(faults.values())

    def _materialise(self, specs: list[BufferSpec]) -> None:
        device, weights = self._device, self._backend.weights
        # Everything is allocated before anything is uploaded, so a model that cannot fit fails at once.
        new = [spec for spec in specs if spec not in weights]
        for spec in new:
            self._owned.append(device.create_buffer(spec))
            self._buffers[spec] = self._owned[-1]
        for spec in new:
            device.fill(self._buffers[spec], spec)
        device.wait()
        # Only weights that arrived whole pass to the backend.
        weights |= {spec: self._buffers[spec] for spec in new if spec.role == "weights"}
        self._owned = [self._buffers[spec] for spec in new if spec.role != "weights"]
        self._buffers |= weights

        for token_class, program in self._programs.items():
            self._bound[token_class] = [(d, device.pipeline(d.shader), self._bind(d)) for d in program]
        for _ in range(self.max_in_flight):
            self._owned.append(device.create_readable(self._readout.reports.size + self._ledger.size))
        self._queue = self._open_queue(self._owned[-self.max_in_flight :])

    def _bind(self, dispatch: Dispatch) -> Any:
        return self._device.bind(
            dispatch.shader, [self._buffers[dispatch.buffers[name]] for name in dispatch.shader.bindings]
        )

    def _open_queue(self, ring: list[Any]) -> StepQueue:
        # Only these two need wgpu's private names.
        if self._is_traced:
            from doppler_engine.backends.wgpu.traced_queue import TracedQueue

            return TracedQueue(self._device, ring, max(map(len, self._programs.values())))
        if self._backend.settings.encoding == "direct":
            from doppler_engine.backends.wgpu.direct_queue import DirectQueue

            return DirectQueue(self._device, ring)
        return StepQueue(self._device, ring)

    def __str__(self) -> str:
        lines = []
        for token_class, program in self._programs.items():
            lines.append(f"{token_class} tokens:")
            lines += [f"  {dispatch.label}: {dispatch.shader.variant}" for dispatch in program]
        return "\n".join(lines)

    def submit(self, step: Step) -> None:
        layout, write = self._contexts[step.token_class].layout, self._device.handle.queue.write_buffer
        with gpu_errors("running a step"):
            for spec, offset, data in self._readout.uploads(step):
                write(self._buffers[spec], offset, data)
            words, counts = layout.encode(step)
            write(self._buffers[layout.buffer], 0, words)
            shape = StepShape._make((*counts, *self._readout.needs(step)))
            copies = [(self._buffers[self._readout.reports], self._readout.reports.size)]
            if self._ledger_width:
                copies.append((self._buffers[self._ledger], 4 * shape.tokens * self._ledger_width))
            self._queue.submit(self._submissions_for(step.token_class, shape), copies)
        self._in_flight.append(step)
        self._last = step.token_class, len(step.outputs)

    def _submissions_for(self, token_class: TokenClass, shape: StepShape) -> list[Any]:
        is_idle = not self._in_flight
        if (key := (token_class, shape, is_idle)) not in self._submissions:
            if len(self._submissions) == _REMEMBERED_SHAPES:
                self._submissions.clear()
            batches: list[list[Command]] = [[]]
            flops, budget = 0.0, self._backend.settings.max_submit_gflop * 1e9
            for dispatch, pipeline, bind_group in self._bound[token_class]:
                if workgroups := dispatch.workgroups(shape):
                    is_head_start = is_idle and sum(map(len, batches)) in _HEAD_STARTS
                    if batches[-1] and (is_head_start or flops + dispatch.flops(shape) > budget):
                        batches.append([])
                        flops = 0.0
                    flops += dispatch.flops(shape)
                    grid = fold_grid(workgroups, self._backend.max_workgroups)
                    batches[-1].append(Command(pipeline, bind_group, grid, dispatch.label, dispatch.shader.variant))
            self._submissions[key] = [self._queue.prepare(batch) for batch in batches]
        return self._submissions[key]

    def collect(self) -> Draws:
        with gpu_errors("reading a step's result"):
            data, step = self._queue.collect(), self._in_flight.popleft()
        ledger = np.frombuffer(data, np.float32, offset=self._readout.reports.size)
        self.observations = Observations(ledger.reshape(len(step.positions), self._ledger_width), self._queue.timings())
        return self._readout.read(data, len(step.outputs))

    def read_logits(self) -> Floats:
        token_class, outputs = self._last
        data = self._device.handle.queue.read_buffer(self._buffers[self._contexts[token_class].buffer(self._logits)])
        stride = padded(self._vocabulary)
        return np.frombuffer(data, np.float32, outputs * stride).reshape(outputs, stride)[:, : self._vocabulary]

    def _buffers_of(self, pool: int) -> list[tuple[Any, int]]:
        return [(self._buffers[spec], page_bytes) for own, spec, page_bytes in self._paged if own == pool]

    def read_pages(self, pool: int, pages: Ints) -> SavedPages:
        with gpu_errors("moving a sequence's pages to the host"):
            return [migration.read_pages(self._device, *paged, pages) for paged in self._buffers_of(pool)]

    def write_pages(self, pool: int, pages: Ints, saved: SavedPages) -> None:
        with gpu_errors("moving a sequence's pages back"):
            for (buffer, page_bytes), rows in zip(self._buffers_of(pool), saved, strict=True):
                migration.write_pages(self._device, buffer, page_bytes, pages, rows)

    def close(self) -> None:
        self._device.wait()
        self._queue.close()
        self._queue = StepQueue(self._device, ())
        self._device.destroy(self._owned)
        for held in (self._owned, self._buffers, self._bound, self._submissions):
            held.clear()


def fold_grid(workgroups: int, most: int) -> tuple[int, int, int]:
    """At least `workgroups`, with no axis above `most` and few to spare."""
    z = ceil_div(workgroups, most * most)
    if z > most:
        raise refuse("backend.max_workgroups", f"{most} along each axis cannot hold a dispatch of {workgroups:,}")
    y = ceil_div(workgroups, z * most)
    return ceil_div(workgroups, y * z), y, z


def _capped(limit: int, cap: int | None) -> int:
    return limit if cap is None else min(limit, cap)


def _memory(specs: list[BufferSpec], dispatches: Iterable[Dispatch]) -> Memory:
    shares = {dispatch.buffers["weights"]: dispatch.weight_share for dispatch in dispatches if dispatch.weight_share}
    return Memory(
        weight_bytes=sum(spec.size for spec in specs if spec.role == "weights"),
        cache_bytes=sum(spec.size for spec in specs if spec.role == "cache"),
        device_bytes=sum(spec.size for spec in specs),
        weight_bytes_per_step=round(sum(spec.size * share for spec, share in shares.items())),
    )
