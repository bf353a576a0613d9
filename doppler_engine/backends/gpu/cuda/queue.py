"""Submitting steps to a CUDA stream. A step whose shape comes again is one CUDA graph."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from doppler_engine.backends.gpu.cuda.cards import checked
from doppler_engine.backends.gpu.driver import Command, Copies, Device, Queue, Writes, is_forked
from doppler_engine.backends.interface import Timing
from doppler_engine.errors import RunError

# Making a graph takes as long as this many steps spend on launching their kernels one by one.
_USES_BEFORE_A_GRAPH = 3
_STAGING_BYTES = 1 << 21  # for each step in flight


class Function(NamedTuple):
    handle: Any
    threads: int
    dynamic_bytes: int


class Arguments(NamedTuple):
    address: int  # of a pointer to each
    memory: object  # keeps those alive


class _Graph:
    def __init__(self, record: Callable[[Any], None]) -> None:
        """Of the work that `record` puts on a stream."""
        stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                record(stream)
            finally:
                ended = cu.cuStreamEndCapture(stream)
            made = cu.cuGraphInstantiate(captured := checked(ended), 0)
            cu.cuGraphDestroy(captured)
            self.handle = checked(made)
            weakref.finalize(self, _free_graph, self.handle).atexit = False
        finally:
            cu.cuStreamDestroy(stream)


def _free_graph(handle: Any) -> None:
    if not is_forked():
        cu.cuGraphExecDestroy(handle)


class _Submission:
    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands, self.uses = commands, 0
        self.graph: _Graph | None = None


class CudaQueue(Queue):
    def __init__(self, device: Device, stream: Any, ring: Sequence[Any]) -> None:
        self._device, self._stream, self._ring = device, stream, deque(ring)
        self._in_flight: deque[tuple[Any, int, Any]] = deque()
        self._events: list[Any] = []
        self._staging: dict[Any, Any] = {}  # by readback buffer: pinned memory, from which a copy never blocks
        self._launch = cu.CUlaunchConfig()
        self._launch.blockDimY = self._launch.blockDimZ = 1
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self._launch.attrs = [early]
        try:
            for readable in ring:
                self._staging[readable] = device.create_readable(_STAGING_BYTES)
        except BaseException:
            self.close()
            raise

    def prepare(self, commands: Sequence[Command]) -> _Submission:
        return _Submission(commands)

    def submit(self, writes: Writes, submissions: Sequence[_Submission], copies: Copies) -> None:
        self._ring.rotate(-1)
        readable, offset = self._ring[-1], 0
        self._write(writes, self._staging[readable])
        for submission in submissions:
            self._run(submission)
        for source, size in copies:
            checked(cu.cuMemcpyDtoHAsync(readable.address + offset, source.address, size, self._stream))
            offset += size
        if len(self._events) <= len(self._in_flight):
            self._events.append(checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        else:
            self._events.append(self._events.pop(0))
        checked(cu.cuEventRecord(self._events[-1], self._stream))
        self._in_flight.append((readable, offset, self._events[-1]))

    def _write(self, writes: Writes, staging: Any) -> None:
        used = 0
        for buffer, offset, data in writes:
            source: bytes | int = data
            if used + len(data) <= staging.size:
                ctypes.memmove(source := staging.address + used, data, len(data))
                used += len(data)
            checked(cu.cuMemcpyHtoDAsync(buffer.address + offset, source, len(data), self._stream))

    def _run(self, submission: _Submission) -> None:
        submission.uses += 1
        if submission.uses == _USES_BEFORE_A_GRAPH:
            submission.graph = _Graph(lambda stream: self._launch_all(submission.commands, stream))
        if submission.graph:
            checked(cu.cuGraphLaunch(submission.graph.handle, self._stream))
        else:
            self.start(submission.commands)

    def start(self, commands: Sequence[Command]) -> None:
        self._launch_all(commands, self._stream)

    def _launch_all(self, commands: Sequence[Command], stream: Any) -> None:
        launch = self._launch
        launch.hStream = stream
        for (handle, threads, dynamic_bytes), arguments, grid, _, overlaps in commands:
            launch.gridDimX, launch.gridDimY, launch.gridDimZ = grid
            launch.blockDimX, launch.sharedMemBytes, launch.numAttrs = threads, dynamic_bytes, int(overlaps)
            checked(cu.cuLaunchKernelEx(launch, handle, arguments.address, 0))

    def collect(self) -> bytes:
        readable, size, done = self._in_flight.popleft()
        checked(cu.cuEventSynchronize(done))
        return ctypes.string_at(readable.address, size)

    def close(self) -> None:
        self._device.settle()
        with suppress(RunError), self._device.errors("closing"):
            while self._events:
                cu.cuEventDestroy(self._events.pop())
        self._device.destroy(self._staging.values())
        self._staging.clear()


class TracedCudaQueue(CudaQueue):
    """Each step is a graph of its own with an event between any two kernels, so that no time is the host's."""

    def __init__(self, device: Device, stream: Any, ring: Sequence[Any]) -> None:
        self._timings: deque[list[Timing]] = deque()
        self._clock = 0
        super().__init__(device, stream, ring)

    def _run(self, submission: _Submission) -> None:
        events: list[Any] = []

        def record(stream: Any) -> None:
            for commands in ([], *([command._replace(overlaps=False)] for command in submission.commands)):
                self._launch_all(commands, stream)
                events.append(checked(cu.cuEventCreate(0)))
                checked(cu.cuEventRecordWithFlags(events[-1], stream, cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL))

        try:
            checked(cu.cuGraphLaunch((graph := _Graph(record)).handle, self._stream))
            self._device.wait()
            times = [self._clock + round(1e6 * checked(cu.cuEventElapsedTime(events[0], each))) for each in events]
        finally:
            for event in events:
                cu.cuEventDestroy(event)
        del graph
        self._clock = times[-1]
        timed = zip((command.dispatch for command in submission.commands), pairwise(times), strict=True)
        self._timings.append([Timing(each.label, each.shader.variant, *span, each.matrix) for each, span in timed])

    def timings(self) -> list[Timing]:
        return self._timings.popleft()
