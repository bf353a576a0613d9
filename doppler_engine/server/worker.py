"""The served model, and the one thread that steps it. Other threads leave messages, which it reads between steps."""

import logging
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from doppler_engine.config.root import Config
from doppler_engine.config.sections import ServerConfig
from doppler_engine.engine.api import Engine
from doppler_engine.engine.capacity import CoreOptions
from doppler_engine.errors import DopplerError, RunError, refuse
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.server.errors import StoppedError
from doppler_engine.server.intake import Intake, base_name, model_digest, model_names
from doppler_engine.server.jobs import ServerJob, Update
from doppler_engine.server.parameters import ClientRequest

if TYPE_CHECKING:
    from doppler_engine.artifacts.adapters.bundle import Bundle

log = logging.getLogger(__name__)

# It is called on the engine's thread, and must not block. An error is the last thing that it hears.
Listener = Callable[[list[Update] | DopplerError], None]


class ServedEngine(Engine):
    """`start`, `cancel`, `swap` and `stop` only leave a message, so any thread may call them."""

    def __init__(self, config: Config[Any], server: ServerConfig) -> None:
        self._server = server
        super().__init__(config)
        self._digest = model_digest(self._core, self._models.digests)
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._listeners: dict[ServerJob, Listener] = {}
        self._refusal: RunError | None = None
        self.restarts = 0
        self.failure: RunError | None = None  # from which it could not recover
        self._note_load()
        self._thread = threading.Thread(target=self._run, name="doppler-engine", daemon=True)
        self._thread.start()

    def _prepare(self, model: ResolvedModel, decisions: Decisions) -> CoreOptions:
        server, swap = self._server, model.config.hot_swap
        if server.max_top_logprobs > model.spec.vocabulary:
            raise refuse("server.max_top_logprobs", f"the model has only {model.spec.vocabulary} tokens")
        self.tokenizer, self._name = model.tokenizer, server.model_name
        if self._name == "auto":
            self._name = decisions.note("server.model_name", base_name(model.config.model.source), "its source")
        self._intake = Intake(model, server, self._constraint)
        if swap and not swap.manifest:
            raise refuse("hot_swap.manifest", "is null, but a server swaps only to the manifest that is named here")
        model_names(self._name, list(model.adapters.named))
        return CoreOptions.for_server(server)

    @property
    def models(self) -> list[str]:
        return list(model_names(self._name, self.adapters))

    def job(self, request: ClientRequest) -> ServerJob:
        """The job for a request. It keeps the adapters that are loaded now, whatever is swapped in later."""
        model = self._core.model
        return self._intake.job(request, model, model_names(self._name, list(model.adapters.named)), self._digest)

    def fetch_bundle(self) -> "Bundle | None":
        """None if the config has no `hot_swap` section."""
        swap = self.config.hot_swap
        return self._swapper.fetch(swap.manifest) if self._swapper and swap and swap.manifest else None

    def _apply(self, bundle: "Bundle") -> list[str]:
        model_names(self._name, [adapter.name for adapter in bundle.adapters])
        return super()._apply(bundle)

    def start(self, job: ServerJob, listener: Listener) -> None:
        self._inbox.put(partial(self._start, job, listener))

    def cancel(self, job: ServerJob) -> None:
        """Stops a job. This is harmless if it has ended."""
        self._inbox.put(partial(self._drop, job))

    def swap(self, bundle: "Bundle") -> Future[object]:
        done: Future[object] = Future()
        self._inbox.put(partial(self._swap, bundle, done))
        return done

    def stop(self) -> None:
        """End all jobs, and any that come later, in a StoppedError. A signal handler may call this."""
        self._inbox.put(self._stop)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        super().close()

    def _run(self) -> None:
        core = self._core
        while True:
            try:
                while not self._inbox.empty() or self._refusal or not core.is_busy:
                    if not (message := self._inbox.get()):
                        return
                    message()
                    self._note_load()
                core.step()
                for failed in (output for job in self._listeners for output in job.outputs if output.failure):
                    core.give_up(failed)
                self._note_load()
                self._tell(list(self._listeners))
            except Exception as error:
                self._recover(error)

    def _note_load(self) -> None:
        """Publishes the occupancy and counters of the last step, for other threads to read."""
        stats = self._core.stats
        totals = stats.counts() | {"decode_steps": stats.decode_steps, "decode_rows": stats.decode_rows}
        self.load = self._core.occupancy, totals | {"restarts": self.restarts}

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
            for output in job.outputs:
                self._core.add(output, job)
        except DopplerError as error:  # as when its adapters do not fit the device
            self._drop(job)
            listener(RunError(str(error)))
        else:
            self._tell([job])  # an echo alone needs no step

    def _drop(self, job: ServerJob) -> None:
        if self._listeners.pop(job, None):
            self._core.drop(job.outputs)

    def _swap(self, bundle: "Bundle", done: Future[object]) -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(self._apply(bundle))
            except Exception as error:
                done.set_exception(error)
                if not isinstance(error, DopplerError):  # the core may be in any state
                    raise

    def _stop(self) -> None:
        self._refusal = StoppedError("the server is shutting down")
        self._end_all(self._refusal)

    def _end_all(self, error: RunError) -> None:
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(type(error)(*error.args))

    def _recover(self, error: Exception) -> None:
        """A broken step may have touched any page, so all jobs fail. Later ones get a new plan."""
        reason = str(error) if isinstance(error, DopplerError) else "".join(traceback.format_exception(error))
        log.error("a step failed, so the caches start empty again: %s", reason)
        self.restarts += 1
        self._end_all(RunError(f"a step failed: {error}"))
        try:
            self._core.rebuild()
            self._note_load()
        except Exception as further:
            self._refusal = self.failure = RunError(f"the engine could not start again: {further}")
