"""An open device. wgpu-py leaks devices, so a process opens each one once."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import wgpu
from numpy.typing import NDArray

from doppler_engine.arrays import round_up
from doppler_engine.artifacts.tensor import PIECE_BYTES
from doppler_engine.backends.gpu.dispatch import BufferSpec
from doppler_engine.backends.gpu.driver import (
    BUFFER_UNIT,
    Device,
    DeviceLimits,
    Queue,
    capped,
    is_forked,
    refuse_forked,
)
from doppler_engine.backends.gpu.shaders import Shader
from doppler_engine.backends.gpu.wgpu.adapters import GpuAdapter
from doppler_engine.backends.interface import DeviceInfo
from doppler_engine.config.sections import WgpuBackendConfig
from doppler_engine.errors import RunError

TIMESTAMPS = "timestamp-query"
_MOST_THREADS = 8  # each holds a piece of the weights
_USAGE = wgpu.BufferUsage
# A buffer that cannot be mapped, as on a lost device, is a plain RuntimeError in wgpu-py.
_FAILURES = (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError)


@contextmanager
def gpu_errors(doing: str) -> Iterator[None]:
    refuse_forked()
    try:
        yield
    except _FAILURES as error:
        raise RunError(f"the GPU failed while {doing}: {' '.join(str(error).split())}") from error


class WgpuDevice(Device):
    errors = staticmethod(gpu_errors)

    def __init__(self, adapter: GpuAdapter, features: frozenset[str]) -> None:
        self.adapter = adapter
        # Asked for up front, so that a traced run can share the weights of the runs before it.
        features |= adapter.features & {TIMESTAMPS}
        try:
            self.handle = adapter.handle.request_device_sync(
                required_features=sorted(features), required_limits=adapter.handle.limits
            )
        except RuntimeError as error:
            raise RunError(f"cannot open {adapter.name}: {error}") from error
        self.info, self.is_software = DeviceInfo(adapter.model, adapter.driver), adapter.is_software
        self.has_timestamps = TIMESTAMPS in features
        # OpenGL has one context, which threads would only fight over.
        self.loading_threads = 1 if "OpenGL" in adapter.name else _MOST_THREADS
        self._staged_bytes = 0
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self.pipeline = lru_cache(maxsize=512)(self._compile)
        self._layouts = cache(self._create_layouts)

    def limits_under(self, settings: WgpuBackendConfig) -> DeviceLimits:
        limits: dict[str, int] = self.handle.limits
        return DeviceLimits(
            threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            bindings=limits["max-storage-buffers-per-shader-stage"],
            binding_bytes=capped(self.adapter.max_binding_bytes, settings.max_binding_bytes),
            workgroups=capped(limits["max-compute-workgroups-per-dimension"], settings.max_workgroups),
            submission_flops=settings.max_submit_gflop * 1e9,
            head_starts=(24, 96),
        )

    def open_queue(self, settings: WgpuBackendConfig, ring: Sequence[Any], traced_dispatches: int) -> Queue:
        from doppler_engine.backends.gpu.wgpu.step_queue import StepQueue, TracedQueue  # they import this module

        if traced_dispatches:
            return TracedQueue(self, ring, traced_dispatches)
        if settings.encoding == "public":
            return StepQueue(self, ring)
        from doppler_engine.backends.gpu.wgpu.direct_queue import DirectQueue  # it needs wgpu's private names

        return DirectQueue(self, ring)

    def create_buffer(self, spec: BufferSpec) -> Any:
        return self._allocate(spec.label, spec.size, _USAGE.STORAGE | _USAGE.COPY_DST | _USAGE.COPY_SRC)

    def create_readable(self, size: int) -> Any:
        return self._allocate("read-back", size, _USAGE.MAP_READ | _USAGE.COPY_DST)

    def create_resolvable(self, size: int) -> Any:
        return self._allocate("timestamps", size, _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)

    def _allocate(self, label: str, size: int, usage: int) -> Any:
        buffer = self.handle.create_buffer(label=label, size=round_up(size, BUFFER_UNIT), usage=usage)
        with self._lock:
            self.live_buffers += 1
        return buffer

    def destroy(self, buffers: Iterable[Any]) -> None:
        for buffer in () if is_forked() else buffers:
            buffer.destroy()
            with self._lock:
                self.live_buffers -= 1

    def fill(self, buffer: Any, spec: BufferSpec) -> None:
        offset = 0
        for piece in spec.content() if spec.content else ():
            with self._writing:
                self.handle.queue.write_buffer(buffer, offset, piece)
                self._staged_bytes += piece.nbytes
                # wgpu keeps a host copy of each write until it has run.
                if self._staged_bytes >= 2 * PIECE_BYTES:
                    self.wait()
            offset += piece.nbytes

    def write(self, buffer: Any, offset: int, data: NDArray[Any]) -> None:
        self.handle.queue.write_buffer(buffer, offset, data)

    def read(self, buffer: Any, parts: Sequence[tuple[int, int]]) -> memoryview:
        *starts, total = accumulate((size for _, size in parts), initial=0)
        staging = self.create_readable(total)
        try:
            self.copy(
                buffer, staging, [(offset, start, size) for (offset, size), start in zip(parts, starts, strict=True)]
            )
            staging.map_sync("READ")
            return memoryview(staging.read_mapped())[:total]
        finally:
            self.destroy([staging])

    def copy(self, source: Any, target: Any, parts: Iterable[tuple[int, int, int]]) -> None:
        encoder = self.handle.create_command_encoder()
        for source_offset, target_offset, size in parts:
            encoder.copy_buffer_to_buffer(source, source_offset, target, target_offset, size)
        self.handle.queue.submit([encoder.finish()])

    def wait(self) -> None:
        self.handle.queue.submit([])
        self.handle._poll_wait()  # the public way, on_submitted_work_done_sync, frees nothing until a later poll
        self._staged_bytes = 0

    def bind(self, shader: Shader, buffers: Sequence[Any]) -> Any:
        entries = [{"binding": index, "resource": {"buffer": buffer}} for index, buffer in enumerate(buffers)]
        return self.handle.create_bind_group(layout=self._layouts(shader.writable)[0], entries=entries)

    def _create_layouts(self, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        kinds = ["storage" if flag else "read-only-storage" for flag in writable]
        entries = [
            {"binding": index, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for index, kind in enumerate(kinds)
        ]
        group = self.handle.create_bind_group_layout(entries=entries)
        return group, self.handle.create_pipeline_layout(bind_group_layouts=[group])

    @gpu_errors("compiling the kernels")
    def _compile(self, shader: Shader) -> Any:
        module = self.handle.create_shader_module(label=shader.kernel, code=shader.source)
        layout = self._layouts(shader.writable)[1]
        return self.handle.create_compute_pipeline(layout=layout, compute={"module": module, "entry_point": "main"})


@cache
def open_device(adapter: GpuAdapter, features: frozenset[str]) -> WgpuDevice:
    return WgpuDevice(adapter, features)
