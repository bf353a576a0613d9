"""An open CUDA device: its primary context, and one stream on which all work runs."""

import ctypes
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from math import inf
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from doppler_engine.arrays import round_up
from doppler_engine.backends.gpu.cuda.cards import CudaCard, CudaError, attribute, checked
from doppler_engine.backends.gpu.cuda.compiler import machine_code, version
from doppler_engine.backends.gpu.cuda.queue import Arguments, CudaQueue, Function, TracedCudaQueue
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
from doppler_engine.backends.interface import DeviceInfo
from doppler_engine.config.sections import CudaBackendConfig
from doppler_engine.errors import RunError

_STATIC_SHARED_BYTES = 48 * 1024
_BINDING_BYTES = 2**33  # kernels count words in 31 bits
_OVERLAPS_FROM = 90  # Hopper


class CudaBuffer(NamedTuple):
    address: int
    size: int
    is_on_host: bool


class CudaDevice(Device):
    is_software, has_timestamps, loading_threads = False, True, 16

    def __init__(self, card: CudaCard) -> None:
        self.card = card
        generation = f"sm_{card.architecture}" if card.has_tensor_cores else None
        self.info = DeviceInfo(card.model, "{}, NVRTC {}.{}".format(card.driver, *version()), generation)
        try:
            self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(card.ordinal))))
        except CudaError as error:
            raise RunError(f"cannot open {card.name}: {error}") from error
        with self.errors("opening it"):
            self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._lock = threading.Lock()
        self.pipeline = cache(self._compile)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """A context is current for one thread, whose own must come back: it may be PyTorch's, on another card."""
        checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        refuse_forked()
        try:
            with self._current():
                yield
        except CudaError as error:
            raise RunError(f"the GPU failed while {doing}: {error}") from error

    def limits_under(self, settings: CudaBackendConfig) -> DeviceLimits:
        return DeviceLimits(
            threads=attribute(self.card.ordinal, "MAX_THREADS_PER_BLOCK"),
            workgroup_bytes=_STATIC_SHARED_BYTES,
            bindings=64,
            binding_bytes=capped(_BINDING_BYTES, settings.max_binding_bytes),
            workgroups=attribute(self.card.ordinal, "MAX_GRID_DIM_X"),
            submission_flops=inf,
            head_starts=(),
            overlap_tokens=settings.overlap_tokens * (self.card.architecture >= _OVERLAPS_FROM),
            dynamic_bytes=attribute(self.card.ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def free_bytes(self) -> int:
        with self.errors("measuring its free memory"):
            status, free, _ = cu.cuMemGetInfo()
            return int(checked((status, free)))

    def open_queue(self, settings: CudaBackendConfig, ring: Sequence[Any], traced_dispatches: int) -> Queue:
        return (TracedCudaQueue if traced_dispatches else CudaQueue)(self, self.stream, ring)

    def create_buffer(self, spec: BufferSpec) -> CudaBuffer:
        size = round_up(max(1, spec.size), BUFFER_UNIT)
        buffer = self._counted(CudaBuffer(int(checked(cu.cuMemAlloc(size))), size, False))
        try:
            checked(cu.cuMemsetD8Async(buffer.address, 0, size, self.stream))
        except BaseException:
            self.destroy([buffer])
            raise
        return buffer

    def create_readable(self, size: int) -> CudaBuffer:
        return self._counted(CudaBuffer(int(checked(cu.cuMemAllocHost(max(1, size)))), size, True))

    def _counted(self, buffer: CudaBuffer) -> CudaBuffer:
        with self._lock:
            self.live_buffers += 1
        return buffer

    def destroy(self, buffers: Iterable[CudaBuffer]) -> None:
        for buffer in () if is_forked() else buffers:
            with suppress(CudaError), self._current():
                (cu.cuMemFreeHost if buffer.is_on_host else cu.cuMemFree)(buffer.address)
            with self._lock:
                self.live_buffers -= 1

    def fill(self, buffer: CudaBuffer, spec: BufferSpec) -> None:
        offset = 0
        with self._current():
            for piece in spec.content() if spec.content else ():
                self.write(buffer, offset, piece)
                offset += piece.nbytes

    def write(self, buffer: CudaBuffer, offset: int, data: NDArray[Any]) -> None:
        """The driver has copied the data away by the time that it returns."""
        assert offset + data.nbytes <= buffer.size
        data = np.ascontiguousarray(data)
        checked(cu.cuMemcpyHtoDAsync(buffer.address + offset, data.ctypes.data, data.nbytes, self.stream))

    def read(self, buffer: CudaBuffer, parts: Sequence[tuple[int, int]]) -> memoryview:
        data = np.empty(sum(size for _, size in parts), np.uint8)
        target = data.ctypes.data
        for offset, size in parts:
            checked(cu.cuMemcpyDtoHAsync(target, buffer.address + offset, size, self.stream))
            target += size
        self.wait()
        return data.data

    def copy(self, source: CudaBuffer, target: CudaBuffer, parts: Iterable[tuple[int, int, int]]) -> None:
        for start, target_start, size in parts:
            checked(cu.cuMemcpyDtoDAsync(target.address + target_start, source.address + start, size, self.stream))

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self.stream))

    def bind(self, shader: Shader, buffers: Sequence[CudaBuffer]) -> Arguments:
        values = (ctypes.c_uint64 * (2 * len(buffers)))(
            *(word for each in buffers for word in (each.address, each.size))
        )
        pointers = (ctypes.c_void_p * len(values))(
            *(ctypes.addressof(values) + 8 * index for index in range(len(values)))
        )
        return Arguments(ctypes.addressof(pointers), (values, pointers))

    def _compile(self, shader: Shader) -> Function:
        code = machine_code(shader, self.card.architecture)
        with self._current():
            handle = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(code)), b"entry"))
            key = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(handle, key, shader.dynamic_bytes))
        return Function(handle, shader.threads, shader.dynamic_bytes)


@cache
def open_card(card: CudaCard) -> CudaDevice:
    return CudaDevice(card)
