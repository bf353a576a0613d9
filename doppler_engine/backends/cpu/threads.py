"""Our own threads over a single-threaded BLAS, whose own threads would change the bits."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

T = TypeVar("T")
_BLAS_LOCKS: dict[int, threading.RLock] = {}  # by process, since a fork may copy one that is held


@cache
def blas_build() -> str:
    # A wheel brings its own. SciPy's, loaded or not, has no bearing on our results.
    loaded = ThreadpoolController().select(user_api="blas").info()
    own = [lib for lib in loaded if any("numpy" in part for part in Path(lib["filepath"]).parts[-3:-1])] or loaded
    builds = (f"{lib['internal_api']} {lib['version']} {lib.get('architecture', '')}" for lib in own)
    return ", ".join(sorted({build.strip() for build in builds})) or "the system's BLAS"


def call_and_restore(call: Callable[[], T], restore: Callable[[], object]) -> T:
    """For the caller's own settings. Ctrl-C can cut short a `finally` or a context manager, so it may restore twice."""
    try:
        try:
            return call()
        finally:
            restore()
    except KeyboardInterrupt:
        restore()
        raise


class ThreadPool:
    """A decode step forks and joins over a hundred times, so this is kept lighter than a pool of futures."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = threads - 1
        self._blas = ThreadpoolController().select(user_api="blas").lib_controllers
        self._start_helpers()

    def _start_helpers(self) -> None:
        self._process, self._calls = os.getpid(), SimpleQueue[Callable[[], None] | None]()
        for _ in range(self._helpers):
            threading.Thread(target=_serve, args=(self._calls,), name="doppler-worker", daemon=True).start()

    def with_one_blas_thread(self, call: Callable[[], T]) -> T:
        """BLAS's thread count belongs to the process, so steps of different engines take turns."""
        lock = _BLAS_LOCKS.get(pid := os.getpid()) or _BLAS_LOCKS.setdefault(pid, threading.RLock())
        counts: dict[LibController, int] = {}

        def limited() -> T:
            lock.acquire()  # from Python 3.14 on, Ctrl-C can come between a `with`'s entry and its body
            for library in self._blas:
                counts[library] = library.num_threads
                library.set_num_threads(1)
            return call()

        def restore() -> None:
            for library, count in counts.items():
                library.set_num_threads(count)
            counts.clear()
            with suppress(RuntimeError):  # this thread does not hold it
                lock.release()

        return call_and_restore(limited, restore)

    def each(self, items: Sequence[T], work: Callable[[T], object]) -> None:
        """Call `work` on every item. Threads, this one among them, take the next item as they come free."""
        if len(items) == 1:
            work(items[0])
            return
        remaining = deque(items)
        reports: SimpleQueue[int | Exception] = SimpleQueue()

        def take_items() -> None:
            finished = 0
            try:
                while True:
                    try:
                        item = remaining.popleft()
                    except IndexError:
                        break
                    work(item)
                    finished += 1
            except Exception as error:
                reports.put(error)
            reports.put(finished)

        for _ in range(min(self._helpers, len(items) - 1)):
            self.start(take_items)
        take_items()
        # Counting items, not threads, means that a helper which has not woken yet is not waited for.
        unfinished = len(items)
        while unfinished:
            if isinstance(report := reports.get(), Exception):
                raise report
            unfinished -= report

    def start(self, call: Callable[[], None]) -> None:
        """On a helper, without waiting for it."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._start_helpers()
        self._calls.put(call)

    def close(self) -> None:
        for _ in range(self._helpers):
            self._calls.put(None)


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    # NaN and infinity are reported once, where they reach the logits.
    with np.errstate(all="ignore"):
        while call := calls.get():
            call()
            del call  # it holds on to the step's arrays
