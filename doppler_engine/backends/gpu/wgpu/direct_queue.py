"""The same queue through wgpu-py's private C bindings.

Encoding costs half as much this way, and a read waits for its own step alone; the public calls wait for all.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from wgpu.backends.wgpu_native._api import ffi, lib, libf

from doppler_engine.backends.gpu.driver import Command, Copies, Writes
from doppler_engine.backends.gpu.wgpu.device import WgpuDevice, gpu_errors
from doppler_engine.backends.gpu.wgpu.step_queue import StepQueue, with_copies_last
from doppler_engine.errors import RunError

# When nothing else is queued, the GPU idles until the host has woken up. So the host stays awake for this long.
_SPIN_SECONDS = 0.02
# A step is held back only while the device has this many others to work on.
_BUSY_STEPS = 2
# The outcome of each finished mapping, by its buffer's address.
_mapped: dict[int, int] = {}
# Ctrl-C can strike inside the callback, which cannot raise. It is kept here and raised from `collect`.
_interruptions: list[BaseException] = []


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def _record_mapping(status: int, message: Any, buffer: Any, unused: Any) -> None:
    _mapped[_address(buffer)] = status


_on_mapped = ffi.callback(
    "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)",
    _record_mapping,
    onerror=lambda kind, error, traceback: _interruptions.append(error or kind()),
)


class DirectQueue(StepQueue):
    """Half of encoding is one long call. A thread makes it for a held step, while the host builds the next.

    Every step that is finished must be submitted, since wgpu-native frees no other.
    """

    def __init__(self, device: WgpuDevice, ring: Sequence[Any]) -> None:
        super().__init__(device, ring)
        _interruptions.clear()
        self._spin_seconds = 0 if device.adapter.is_software else _SPIN_SECONDS
        self._callback = ffi.new("WGPUBufferMapCallbackInfo *")
        self._callback.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._callback.callback = _on_mapped
        self._finisher = ThreadPoolExecutor(1, "doppler-encoder")
        self._send_held: Callable[[], None] | None = None

    def prepare(self, commands: Sequence[Command]) -> Any:
        return [(pipeline._internal, bind_group._internal, *grid) for pipeline, bind_group, grid, *_ in commands]

    def submit(self, writes: Writes, submissions: Sequence[Any], copies: Copies) -> None:
        readable, size = self._next_readable()._internal, sum(size for _, size in copies)
        encoders = (self._record(*each, readable) for each in with_copies_last(submissions, copies))
        # Python's pools take no job once the main thread has ended.
        if len(self._in_flight) >= _BUSY_STEPS and threading.main_thread().is_alive():
            finishing = self._finisher.submit(list, map(_finish, list(encoders)))
            self.flush()
            self._send_held = lambda: self._send(writes, finishing.result(), readable, size)
        else:
            self.flush()
            self._send(writes, map(_finish, encoders), readable, size)

    def flush(self) -> None:
        if send := self._send_held:
            self._send_held = _refuse_to_go_on  # which stays if this step is lost
            send()
            self._send_held = None

    def _send(self, writes: Writes, finished: Iterable[Any], readable: Any, size: int) -> None:
        self._write(writes)
        *_, index = map(self._submit, finished)
        _mapped.pop(_address(readable), None)
        self._callback.userdata1 = readable
        libf.wgpuBufferMapAsync(readable, lib.WGPUMapMode_Read, 0, size, self._callback[0])
        self._in_flight.append((readable, size, ffi.new("WGPUSubmissionIndex *", index)))

    def start(self, commands: Sequence[Command]) -> None:
        self._submit(_finish(self._record(self.prepare(commands), (), None)))

    def _record(self, commands: Any, copies: Copies, readable: Any) -> Any:
        # `libf` raises wgpu's errors and `lib` is quicker. Errors in a pass surface when its encoder finishes.
        set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch, null = lib.wgpuComputePassEncoderDispatchWorkgroups, ffi.NULL
        encoder = ffi.gc(
            libf.wgpuDeviceCreateCommandEncoder(self._device._internal, null), lib.wgpuCommandEncoderRelease
        )
        with ffi.gc(
            lib.wgpuCommandEncoderBeginComputePass(encoder, null), lib.wgpuComputePassEncoderRelease
        ) as compute:
            for pipeline, bind_group, x, y, z in commands:
                set_pipeline(compute, pipeline)
                set_group(compute, 0, bind_group, 0, null)
                dispatch(compute, x, y, z)
            libf.wgpuComputePassEncoderEnd(compute)
        offset = 0
        for source, size in copies:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source._internal, 0, readable, offset, size)
            offset += size
        return encoder

    def _submit(self, finished: Any) -> int:
        buffers = ffi.new("WGPUCommandBuffer[]", [finished])
        return int(libf.wgpuQueueSubmitForIndex(self._device.queue._internal, 1, buffers))

    def collect(self) -> bytes:
        if len(self._in_flight) < _BUSY_STEPS:
            self.flush()
        buffer, size, index = self._in_flight.popleft()
        spins_until = time.perf_counter() + (0 if self._in_flight else self._spin_seconds)
        while not _interruptions and _address(buffer) not in _mapped:
            waits = time.perf_counter() >= spins_until
            libf.wgpuDevicePoll(self._device._internal, waits, index if waits else ffi.NULL)
        if _interruptions:
            raise _interruptions.pop()
        if _mapped.pop(_address(buffer)) != lib.WGPUMapAsyncStatus_Success:
            raise RunError("the GPU gave no result: the device was lost or ran out of memory")
        data = bytes(ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer, 0, size), size))
        lib.wgpuBufferUnmap(buffer)
        return data

    def close(self) -> None:
        # wgpu aborts the process if a buffer is destroyed while commands that use it are being finished.
        self._finisher.shutdown()
        with suppress(RunError), gpu_errors("closing"):
            self.flush()


def _finish(encoder: Any) -> Any:
    return ffi.gc(libf.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)


def _refuse_to_go_on() -> None:
    raise RunError("an earlier step failed or was interrupted")
