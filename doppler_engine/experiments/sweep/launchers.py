"""Where a sweep's units run: in this process, or in workers on this machine. Slurm has a module of its own."""

import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Self

from doppler_engine.config.root import Config
from doppler_engine.experiments.sweep.mailbox import Mailbox
from doppler_engine.experiments.sweep.worker import run_beside, run_unit
from doppler_engine.loading.allocation import VISIBLE_DEVICES
from doppler_engine.loading.devices import ONLY_RANK, LocalRank

Units = dict[str, Config[Any]]
_POLL_SECONDS = 0.05


class Launcher:
    """This one runs one unit after another, in this process."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox

    def has_queued(self, unit: str) -> bool:
        """Whether an earlier process launched it, and it has yet to end."""
        return False

    def run(self, units: Units) -> Iterator[str]:
        """Run units that are in the mailbox, and name each as it ends."""
        for unit in units:
            if run_unit(self.mailbox, unit, ONLY_RANK):
                yield unit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """End whatever still runs."""


class LocalWorker:
    """Runs one unit at a time, in another process. Its rank decides its GPU."""

    def __init__(self, mailbox: Mailbox, rank: LocalRank) -> None:
        self.arguments = (mailbox, rank, os.getpid(), os.environ.get(VISIBLE_DEVICES))

    def start(self, unit: str) -> None:
        raise NotImplementedError

    def outcome(self) -> str | None:
        """None while the unit runs. After that, what is known of its process, in case it was lost."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class JoblibWorker(LocalWorker):
    """It has a pool of its own, since a pool ends all its processes when one of them dies."""

    _pool: Any = None
    _future: Future[None]

    def start(self, unit: str) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        self._pool = self._pool or ProcessPoolExecutor(max_workers=1)
        self._future = self._pool.submit(run_beside, unit, *self.arguments)

    def outcome(self) -> str | None:
        if not self._future.done():
            return None
        if (error := self._future.exception()) is None:
            return "it ended early"
        self.close()
        return f"{type(error).__name__}: {' '.join(str(error).split())}"

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
            self._pool = None


class SubmititWorker(LocalWorker):
    def __init__(self, mailbox: Mailbox, rank: LocalRank, timeout_min: int) -> None:
        from submitit import LocalExecutor

        super().__init__(mailbox, rank)
        self._executor = LocalExecutor(mailbox.folder / "submitit")
        self._executor.update_parameters(timeout_min=timeout_min)
        self._job: Any = None

    def start(self, unit: str) -> None:
        self._job = self._executor.submit(run_beside, unit, *self.arguments)

    def outcome(self) -> str | None:
        return f"see {self._job.paths.stderr}" if self._job.done() else None

    def close(self) -> None:
        if self._job:
            self._job.cancel()


class LocalLauncher(Launcher):
    def __init__(self, mailbox: Mailbox, workers: list[LocalWorker]) -> None:
        super().__init__(mailbox)
        self._workers = workers

    def run(self, units: Units) -> Iterator[str]:
        mailbox, waiting = self.mailbox, deque(units)
        busy: dict[LocalWorker, str] = {}
        while busy or (waiting and not mailbox.is_stopped):
            for worker in self._workers:
                if worker in busy and (outcome := worker.outcome()):
                    if not mailbox.has_ended(unit := busy.pop(worker)) and not mailbox.is_stopped:
                        mailbox.end(unit, f"its worker was lost: {outcome}")
                    if mailbox.has_ended(unit):
                        yield unit
                if worker not in busy and waiting and not mailbox.is_stopped:
                    busy[worker] = waiting.popleft()
                    worker.start(busy[worker])
            time.sleep(_POLL_SECONDS)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for worker in self._workers:
            worker.close()
