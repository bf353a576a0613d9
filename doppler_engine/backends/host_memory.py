"""Checking that a load fits in host memory. Linux overcommits, and would later kill the process without a message."""

import math
import mmap
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from doppler_engine.errors import RunError

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For cgroups 2 and 1, by controller: the limit's file, and the line of memory.stat that counts what cannot be dropped.
_LIMITS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


@contextmanager
def memory_errors(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RunError(f"not enough memory for {purpose}") from error


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take memory only where they are written. `np.zeros` touches any memory that the allocator reuses."""
    try:
        pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError from error
    return np.frombuffer(pages, dtype).reshape(shape)


def refuse_excess(needs: Mapping[str, int], cure: str) -> None:
    """Refuses allocations that exceed the free memory. `needs` has their sizes in bytes, by purpose."""
    if (needed := sum(needs.values())) > (free := free_bytes()):
        parts = ", ".join(f"{size:,} for {purpose}" for purpose, size in needs.items() if size)
        raise RunError(f"this needs {needed:,} bytes of memory ({parts}), but only {free:,} are free; {cure}")


def free_bytes() -> int:
    """The free memory, including swap: a run that is merely slow is not refused."""
    with warnings.catch_warnings(action="ignore"):  # of paging counters that some containers lack
        memory, swap = psutil.virtual_memory(), psutil.swap_memory()
    if sys.platform != "linux":  # other systems enlarge their swap as it fills
        return memory.total + swap.total
    return min([memory.available, *_room_in_groups()]) + swap.free


def _room_in_groups() -> Iterator[int]:
    """The memory left under each cgroup above the process, such as a container's or a cluster job's."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.is_file() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _LIMITS:
            continue
        (limit, held), own = _LIMITS[controller], Path(name.lstrip("/"))
        for group in (_GROUPS / controller / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # a level that is hidden, or whose limit is "max"
                usage = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield max(0, int((group / limit).read_text()) - int(usage[held]))
