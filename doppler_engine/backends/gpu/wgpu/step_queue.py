"""Submitting steps and reading their reports: plainly, or with timestamps around each dispatch."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from wgpu.backends.wgpu_native._api import lib

from doppler_engine.arrays import Ints, ceil_div
from doppler_engine.backends.gpu.driver import Command, Copies, Queue, Writes
from doppler_engine.backends.gpu.wgpu.device import WgpuDevice
from doppler_engine.backends.interface import Timing


def encode_pass(encoder: Any, commands: Sequence[Command], **options: Any) -> None:
    compute = encoder.begin_compute_pass(**options)
    for command in commands:
        compute.set_pipeline(command.pipeline)
        compute.set_bind_group(0, command.bind_group)
        compute.dispatch_workgroups(*command.grid)
    compute.end()


def with_copies_last(submissions: Sequence[Any], copies: Copies) -> list[tuple[Any, Copies]]:
    return [*((commands, ()) for commands in submissions[:-1]), (submissions[-1], copies)]


class StepQueue(Queue):
    def __init__(self, device: WgpuDevice, ring: Sequence[Any]) -> None:
        self._device = device.handle
        self._ring = deque(ring)
        self._in_flight: deque[Any] = deque()

    def submit(self, writes: Writes, submissions: Sequence[Any], copies: Copies) -> None:
        self._write(writes)
        readable, offset = self._next_readable(), 0
        for commands, own_copies in with_copies_last(submissions, copies):
            encoder = self._device.create_command_encoder()
            self._encode(encoder, commands)
            for source, size in own_copies:
                encoder.copy_buffer_to_buffer(source, 0, readable, offset, size)
                offset += size
            self._device.queue.submit([encoder.finish()])
        self._in_flight.append((readable, offset))

    def _write(self, writes: Writes) -> None:
        for write in writes:
            self._device.queue.write_buffer(*write)

    def _next_readable(self) -> Any:
        self._ring.rotate(-1)
        return self._ring[-1]

    def start(self, commands: Sequence[Command]) -> None:
        encoder = self._device.create_command_encoder()
        encode_pass(encoder, commands)
        self._device.queue.submit([encoder.finish()])

    def _encode(self, encoder: Any, commands: Sequence[Command]) -> None:
        encode_pass(encoder, commands)

    def collect(self) -> bytes:
        readable, size = self._in_flight.popleft()
        readable.map_sync("READ", 0, size)
        data = bytes(readable.read_mapped(0, size))
        readable.unmap()
        return data


_STAMP_BYTES = 8
_SET_STAMPS = 4096  # WebGPU's most for a query set


class TracedQueue(StepQueue):
    def __init__(self, device: WgpuDevice, ring: Sequence[Any], most_dispatches: int) -> None:
        super().__init__(device, ring)
        self._owner = device
        sets = ceil_div(2 * most_dispatches, _SET_STAMPS)
        self._sets = [self._device.create_query_set(type="timestamp", count=_SET_STAMPS) for _ in range(sets)]
        # wgpu-py has no public way to the length of a tick.
        self._tick_ns = float(lib.wgpuQueueGetTimestampPeriod(self._device.queue._internal))
        self._encoded: list[Command] = []
        self._timings: deque[list[Timing]] = deque()
        # Last, since a queue that was never made is never closed.
        self._stamps = device.create_resolvable(sets * _SET_STAMPS * _STAMP_BYTES)

    def _encode(self, encoder: Any, commands: Sequence[Command]) -> None:
        for command in commands:
            number, index = divmod(2 * len(self._encoded), _SET_STAMPS)
            stamps = {"beginning_of_pass_write_index": index, "end_of_pass_write_index": index + 1}
            encode_pass(encoder, [command], timestamp_writes={"query_set": self._sets[number], **stamps})
            self._encoded.append(command)

    def submit(self, writes: Writes, submissions: Sequence[Any], copies: Copies) -> None:
        self._encoded = []
        super().submit(writes, submissions, copies)
        count, encoder = 2 * len(self._encoded), self._device.create_command_encoder()
        for query_set, first in zip(self._sets, range(0, count, _SET_STAMPS), strict=False):
            encoder.resolve_query_set(query_set, 0, min(_SET_STAMPS, count - first), self._stamps, first * _STAMP_BYTES)
        self._device.queue.submit([encoder.finish()])
        ticks = np.frombuffer(self._device.queue.read_buffer(self._stamps, 0, count * _STAMP_BYTES), np.uint64)
        times = nanoseconds(ticks, self._tick_ns).reshape(-1, 2).tolist()
        timed = zip((command.dispatch for command in self._encoded), times, strict=True)
        self._timings.append(
            [Timing(each.label, each.shader.variant, span[0], span[1], each.matrix) for each, span in timed]
        )

    def timings(self) -> list[Timing]:
        return self._timings.popleft()

    def close(self) -> None:
        self._owner.destroy([self._stamps])


def nanoseconds(ticks: NDArray[np.uint64], tick_ns: float) -> Ints:
    """Converts ticks to nanoseconds. A device may reset its clock, so a step backwards counts as no time."""
    # Only differences are small enough to be exact as floats.
    elapsed = np.diff(ticks, prepend=ticks[0]).astype(np.int64).clip(min=0).cumsum()
    return np.asarray(round(int(ticks[0]) * tick_ns) + (elapsed * tick_ns).astype(np.int64))
