"""A queue that gives each dispatch a pass of its own, between two timestamps."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from wgpu.backends.wgpu_native._api import lib

from doppler_engine.arrays import Ints, ceil_div
from doppler_engine.backends.gpu.wgpu.device import Device
from doppler_engine.backends.gpu.wgpu.step_queue import Command, Copies, StepQueue, Writes, encode_pass
from doppler_engine.backends.interface import Timing

_STAMP_BYTES = 8
_SET_STAMPS = 4096  # WebGPU's most for a query set


class TracedQueue(StepQueue):
    def __init__(self, device: Device, ring: Sequence[Any], most_dispatches: int) -> None:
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
