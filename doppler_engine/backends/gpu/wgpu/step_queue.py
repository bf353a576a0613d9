"""Submitting steps and reading their reports, through wgpu's public methods."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from doppler_engine.backends.gpu.dispatch import Dispatch
from doppler_engine.backends.gpu.wgpu.device import Device
from doppler_engine.backends.interface import Timing


class Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]
    dispatch: Dispatch


# Buffers to read back, each with a byte count from its start. The results are concatenated.
Copies = Sequence[tuple[Any, int]]
# A buffer, an offset, and what is written there before the step runs.
Writes = Sequence[tuple[Any, int, bytes]]


def encode_pass(encoder: Any, commands: Sequence[Command], **options: Any) -> None:
    compute = encoder.begin_compute_pass(**options)
    for command in commands:
        compute.set_pipeline(command.pipeline)
        compute.set_bind_group(0, command.bind_group)
        compute.dispatch_workgroups(*command.grid)
    compute.end()


def with_copies_last(submissions: Sequence[Any], copies: Copies) -> list[tuple[Any, Copies]]:
    return [*((commands, ()) for commands in submissions[:-1]), (submissions[-1], copies)]


class StepQueue:
    """Runs steps in order. Each one in flight has its own readback buffer, so the next need not wait for the host."""

    def __init__(self, device: Device, ring: Sequence[Any]) -> None:
        self._device = device.handle
        self._ring = deque(ring)
        self._in_flight: deque[Any] = deque()

    def prepare(self, commands: Sequence[Command]) -> Any:
        """The commands of one submission, in the form that `submit` takes."""
        return commands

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

    def flush(self) -> None:
        """Call this before any other use of the steps' buffers: a queue may hold its last step back."""

    def _write(self, writes: Writes) -> None:
        for write in writes:
            self._device.queue.write_buffer(*write)

    def _next_readable(self) -> Any:
        self._ring.rotate(-1)
        return self._ring[-1]

    def start(self, commands: Sequence[Command]) -> None:
        """Submits commands with no readback."""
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

    def timings(self) -> list[Timing]:
        """The kernel timings of the last collected step."""
        return []

    def close(self) -> None: ...
