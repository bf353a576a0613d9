"""Our own threads over a single-threaded BLAS, whose own threads would change the bits."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

# BLAS's thread count belongs to the process, so steps of different engines take turns.
_BLAS_IN_USE = threading.Lock()


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="doppler")
        self._blas = ThreadpoolController().select(user_api="blas")

    def blas_build(self) -> str:
        builds = (f"{lib['internal_api']} {lib['version']} {lib.get('architecture', '')}" for lib in self._blas.info())
        return ", ".join(sorted({build.strip() for build in builds})) or "the system's BLAS"

    @contextmanager
    def single_threaded_blas(self) -> Iterator[None]:
        with _BLAS_IN_USE, self._blas.limit(limits=1):
            yield

    def split(self, count: int, work: Callable[[int, int], None]) -> None:
        """Call `work(start, stop)` on even shares of `range(count)`, one of them on this thread."""
        shares = min(self.threads, count)
        edges = [count * share // shares for share in range(shares + 1)]
        others = [self._pool.submit(_quietly, work, edges[share], edges[share + 1]) for share in range(1, shares)]
        try:
            work(0, edges[1])
        except BaseException:
            wait(others)
            raise
        for other in others:
            other.result()

    def close(self) -> None:
        self._pool.shutdown()


def _quietly(work: Callable[[int, int], None], start: int, stop: int) -> None:
    # NaN and infinity are reported once, where they reach the logits.
    with np.errstate(all="ignore"):
        work(start, stop)
