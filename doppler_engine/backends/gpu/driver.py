"""What a GPU driver gives to plans: buffers, compiling, dispatching and reading back."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Ints
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch
from doppler_engine.backends.gpu.shaders import Shader
from doppler_engine.backends.interface import DeviceInfo, Timing
from doppler_engine.errors import RunError

# Every buffer is allocated in whole units of this many bytes, and bound whole.
BUFFER_UNIT = 16
_started_in: list[int] = []  # the process in which a driver was loaded


def note_start() -> None:
    _started_in.append(os.getpid())


def is_forked() -> bool:
    """A driver's threads and its connection to the GPU do not survive a fork."""
    return bool(_started_in) and _started_in[0] != os.getpid()


def refuse_forked() -> None:
    if is_forked():
        raise RunError(
            "this process was forked after its parent had used the GPU, so it cannot use it; "
            'start it with `spawn`, as in multiprocessing.get_context("spawn")'
        )


class DeviceLimits(NamedTuple):
    threads: int  # of a workgroup
    workgroup_bytes: int
    bindings: int
    binding_bytes: int
    workgroups: int  # along one axis
    submission_flops: float
    # An idle device gets this many dispatches early, and works on them while the rest are encoded.
    head_starts: tuple[int, ...]
    overlap_tokens: int = 0  # the most of a step whose kernels may start early
    dynamic_bytes: int = 0  # of workgroup memory, for the kernels of kernels/cuda/


class Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int, int]
    dispatch: Dispatch
    overlaps: bool


# Buffers to read back, each with a byte count from its start. The results are concatenated.
Copies = Sequence[tuple[Any, int]]
# A buffer, an offset, and what is written there before the step runs.
Writes = Sequence[tuple[Any, int, bytes]]


class Queue(ABC):
    """Runs steps in order. Each one in flight has its own readback buffer, so the next need not wait for the host."""

    def prepare(self, commands: Sequence[Command]) -> Any:
        """The commands of one submission, in the form that `submit` takes."""
        return commands

    @abstractmethod
    def submit(self, writes: Writes, submissions: Sequence[Any], copies: Copies) -> None: ...

    @abstractmethod
    def start(self, commands: Sequence[Command]) -> None:
        """Submits commands with no readback."""

    def flush(self) -> None:
        """Call this before any other use of the steps' buffers: a queue may hold its last step back."""
        return

    @abstractmethod
    def collect(self) -> bytes: ...

    def timings(self) -> list[Timing]:
        """The kernel timings of the last collected step."""
        return []

    def close(self) -> None:
        return


class Device(ABC):
    """An open device. Buffers start as zeros, and all work runs in the order in which it was asked for."""

    info: DeviceInfo
    is_software: bool
    has_timestamps: bool
    loading_threads: int
    pipeline: Callable[[Shader], Any]  # compiles it, and keeps it for the next engine of the same shape
    live_buffers = 0

    @abstractmethod
    def errors(self, doing: str) -> AbstractContextManager[None]:
        """Goes around every other call, and turns the driver's failures into a `RunError`."""

    @abstractmethod
    def limits_under(self, settings: Any) -> DeviceLimits:
        """Within the caps of the config's `backend` section."""

    def free_bytes(self) -> int | None:
        """None if the driver cannot tell."""
        return None

    @abstractmethod
    def open_queue(self, settings: Any, ring: Sequence[Any], traced_dispatches: int) -> Queue:
        """`ring` has a readable buffer for each step in flight. A step may time up to `traced_dispatches`."""

    @abstractmethod
    def create_buffer(self, spec: BufferSpec) -> Any: ...

    @abstractmethod
    def create_readable(self, size: int) -> Any: ...

    @abstractmethod
    def destroy(self, buffers: Iterable[Any]) -> None: ...

    @abstractmethod
    def bind(self, shader: Shader, buffers: Sequence[Any]) -> Any: ...

    @abstractmethod
    def fill(self, buffer: Any, spec: BufferSpec) -> None:
        """Threads may do this side by side. Making the pieces takes longer than writing them."""

    @abstractmethod
    def write(self, buffer: Any, offset: int, data: NDArray[Any]) -> None: ...

    @abstractmethod
    def read(self, buffer: Any, parts: Sequence[tuple[int, int]]) -> memoryview:
        """Those parts, each an offset and a size, one after another. It waits for all submitted work."""

    @abstractmethod
    def copy(self, source: Any, target: Any, parts: Iterable[tuple[int, int, int]]) -> None:
        """Each part is an offset in the source, one in the target, and a size."""

    @abstractmethod
    def wait(self) -> None: ...

    def settle(self) -> None:
        """Wait, in order to close. A lost device must neither keep its buffers nor hide the error that it caused."""
        with suppress(RunError), self.errors("closing"):
            self.wait()

    def side_by_side(self, jobs: Iterable[Callable[[], object]]) -> None:
        """After a failure, those that have begun end before it is raised, and the others never begin."""
        if not threading.main_thread().is_alive():  # Python's pools then take no job
            for job in jobs:
                job()
            return
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, self.loading_threads))
        try:
            for future in as_completed(map(pool.submit, jobs)):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def read_pages(self, buffer: Any, page_bytes: int, pages: Ints) -> NDArray[np.uint8]:
        parts = [(page * page_bytes, (stop - start) * page_bytes) for page, start, stop in _runs(pages)]
        return np.frombuffer(self.read(buffer, parts), np.uint8).reshape(len(pages), -1)

    def write_pages(self, buffer: Any, page_bytes: int, pages: Ints, saved: NDArray[Any]) -> None:
        for page, start, stop in _runs(pages):
            self.write(buffer, page * page_bytes, saved[start:stop])


def capped(limit: int, cap: int | None) -> int:
    return limit if cap is None else min(limit, cap)


def _runs(pages: Ints) -> Iterator[tuple[int, int, int]]:
    """For each run of neighbouring pages: its first page, and its start and stop in the list."""
    starts = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist()]
    return ((int(pages[start]), start, stop) for start, stop in zip(starts, [*starts[1:], len(pages)], strict=True))
