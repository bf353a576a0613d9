"""An open device. wgpu-py leaks devices, so a process opens each one once."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from doppler_engine.arrays import Ints, round_up
from doppler_engine.artifacts.tensor import PIECE_BYTES
from doppler_engine.backends.gpu.dispatch import BufferSpec
from doppler_engine.backends.gpu.shaders import Shader
from doppler_engine.backends.gpu.wgpu.adapters import BUFFER_UNIT, GpuAdapter, is_forked, refuse_forked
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


class Device:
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
        self.limits: dict[str, int] = self.handle.limits
        self.live_buffers = 0
        self._staged_bytes = 0
        self._lock, self._writing = threading.Lock(), threading.Lock()
        # Compiled code holds no buffers, and keeping it makes the next engine of the same shape start quickly.
        self.pipeline = lru_cache(maxsize=512)(self._compile)
        self._layouts = cache(self._create_layouts)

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
        """Threads may do this side by side. Making the pieces takes longer than writing them."""
        offset = 0
        for piece in spec.content() if spec.content else ():
            with self._writing:
                self.handle.queue.write_buffer(buffer, offset, piece)
                self._staged_bytes += piece.nbytes
                # wgpu keeps a host copy of each write until it has run.
                if self._staged_bytes >= 2 * PIECE_BYTES:
                    self.wait()
            offset += piece.nbytes

    def wait(self) -> None:
        self.handle.queue.submit([])
        self.handle._poll_wait()  # the public way, on_submitted_work_done_sync, frees nothing until a later poll
        self._staged_bytes = 0

    def settle(self) -> None:
        """Wait, in order to close. A lost device must neither keep its buffers nor hide the error that it caused."""
        with suppress(RunError), gpu_errors("closing"):
            self.wait()

    def side_by_side(self, jobs: Iterable[Callable[[], object]]) -> None:
        """After a failure, those that have begun end before it is raised, and the others never begin."""
        if not threading.main_thread().is_alive():  # Python's pools then take no job
            for job in jobs:
                job()
            return
        # OpenGL has one context, which threads would only fight over.
        pool = ThreadPoolExecutor(1 if "OpenGL" in self.adapter.name else min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            for future in as_completed(map(pool.submit, jobs)):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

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
def open_device(adapter: GpuAdapter, features: frozenset[str]) -> Device:
    return Device(adapter, features)


def _runs(pages: Ints) -> Iterator[tuple[int, int, int]]:
    """For each run of neighbouring pages: its first page, and its start and stop in the list."""
    starts = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist()]
    return ((int(pages[start]), start, stop) for start, stop in zip(starts, [*starts[1:], len(pages)], strict=True))


def read_pages(device: Device, buffer: Any, page_bytes: int, pages: Ints) -> NDArray[np.uint8]:
    staging = device.create_readable(len(pages) * page_bytes)
    try:
        encoder = device.handle.create_command_encoder()
        for page, start, stop in _runs(pages):
            encoder.copy_buffer_to_buffer(
                buffer, page * page_bytes, staging, start * page_bytes, (stop - start) * page_bytes
            )
        device.handle.queue.submit([encoder.finish()])
        staging.map_sync("READ")
        return np.frombuffer(staging.read_mapped(), np.uint8, len(pages) * page_bytes).reshape(len(pages), -1)
    finally:
        device.destroy([staging])


def write_pages(device: Device, buffer: Any, page_bytes: int, pages: Ints, saved: NDArray[Any]) -> None:
    for page, start, stop in _runs(pages):
        device.handle.queue.write_buffer(buffer, page * page_bytes, saved[start:stop])
