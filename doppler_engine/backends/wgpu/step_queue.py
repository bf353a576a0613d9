"""Submitting steps and reading their reports, through wgpu's public methods."""

from collections import deque
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

from doppler_engine.backends.wgpu.device import Device


class Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]


class StepQueue:
    """Each step in flight has a read-back buffer of its own, so the next step need not wait for the host."""

    def __init__(self, device: Device, reports: Any, ring: Sequence[Any]) -> None:
        self._device = device.handle
        self._reports = reports
        self._ring = cycle(ring)
        self._in_flight: deque[Any] = deque()

    def prepare(self, commands: Sequence[Command]) -> Any:
        """The commands of one submission, in the form that `submit` takes."""
        return commands

    def submit(self, submissions: Sequence[Any]) -> None:
        readable = next(self._ring)
        for commands in submissions:
            encoder = self._device.create_command_encoder()
            compute = encoder.begin_compute_pass()
            for pipeline, bind_group, grid in commands:
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bind_group)
                compute.dispatch_workgroups(*grid)
            compute.end()
            if commands is submissions[-1]:
                encoder.copy_buffer_to_buffer(self._reports, 0, readable, 0, readable.size)
            self._device.queue.submit([encoder.finish()])
        self._in_flight.append(readable)

    def collect(self) -> bytes:
        readable = self._in_flight.popleft()
        readable.map_sync("READ")
        data = bytes(readable.read_mapped())
        readable.unmap()
        return data
