"""The process's peak memory during one run. The system's own figure covers the process's whole life."""

import threading

import psutil

_INTERVAL_SECONDS = 0.02


class PeakMemory:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._peak = 0
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="doppler-memory", daemon=True).start()

    def so_far(self) -> int:
        self._peak = max(self._peak, self._process.memory_info().rss)
        return self._peak

    def close(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_INTERVAL_SECONDS):
            self.so_far()
