"""The one thread that runs a service. Other threads leave it messages, which it reads between steps."""

import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from doppler_engine.errors import DopplerError, RunError
from doppler_engine.runtime.serving.job import ServerJob, Update
from doppler_engine.runtime.serving.request import StoppedError
from doppler_engine.runtime.serving.service import Service

if TYPE_CHECKING:
    from doppler_engine.artifacts.adapters.bundle import Bundle

log = logging.getLogger(__name__)

# It is called on the worker's thread, and must not block. An error is the last thing that it hears.
Listener = Callable[[list[Update] | DopplerError], None]


class EngineThread:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._listeners: dict[ServerJob, Listener] = {}
        self._refusal: RunError | None = None
        self.load = service.load  # as of the last step
        self.restarts = 0
        self.failure: RunError | None = None  # from which it could not recover
        self._thread = threading.Thread(target=self._run, name="doppler-engine", daemon=True)
        self._thread.start()

    def submit(self, job: ServerJob, listener: Listener) -> None:
        self._inbox.put(partial(self._start, job, listener))

    def cancel(self, job: ServerJob) -> None:
        """Harmless for a job that has ended."""
        self._inbox.put(partial(self._drop, job))

    def swap(self, bundle: "Bundle") -> Future[None]:
        done: Future[None] = Future()
        self._inbox.put(partial(self._swap, bundle, done))
        return done

    def stop(self) -> None:
        """End all jobs, and any that come later, in a StoppedError. A signal handler may call this."""
        self._inbox.put(self._stop)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                while not self._inbox.empty() or not self._has_work:
                    if not self._read():
                        return
                self._service.step(list(self._listeners))
                self.load = self._service.load
                self._tell(list(self._listeners))
            except Exception as error:
                self._recover(error)

    @property
    def _has_work(self) -> bool:
        return not self._refusal and self._service.is_busy

    def _read(self) -> bool:
        if message := self._inbox.get():
            message()
            self.load = self._service.load
        return message is not None

    def _tell(self, jobs: list[ServerJob]) -> None:
        for job in jobs:
            if updates := job.news():
                self._listeners[job](updates)
            if job.has_ended:
                del self._listeners[job]

    def _start(self, job: ServerJob, listener: Listener) -> None:
        if self._refusal:
            listener(type(self._refusal)(*self._refusal.args))  # one error, raised again and again, would hoard frames
            return
        self._listeners[job] = listener
        try:
            self._service.start(job)
        except DopplerError as error:
            self._listeners.pop(job)(RunError(str(error)))
        else:
            self._tell([job])  # an echo alone needs no step

    def _drop(self, job: ServerJob) -> None:
        if self._listeners.pop(job, None):
            self._service.drop(job)

    def _swap(self, bundle: "Bundle", done: Future[None]) -> None:
        if done.set_running_or_notify_cancel():
            try:
                self._service.swap(bundle)
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def _stop(self) -> None:
        self._refusal = StoppedError("the server is shutting down")
        self._end_all(self._refusal)

    def _end_all(self, error: RunError) -> None:
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(type(error)(*error.args))

    def _recover(self, error: Exception) -> None:
        """A broken step may have touched any page, so all jobs fail. Later ones get new plans."""
        reason = str(error) if isinstance(error, DopplerError) else "".join(traceback.format_exception(error))
        log.error("a step failed, so the caches start empty again: %s", reason)
        self.restarts += 1
        self._end_all(RunError(f"a step failed: {error}"))
        try:
            self._service.restart()
            self.load = self._service.load
        except Exception as further:
            self._refusal = self.failure = RunError(f"the engine could not start again: {further}")
