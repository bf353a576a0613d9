"""A loaded model that takes jobs and drops them between any two steps."""

import logging
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.sections import ServerConfig
from doppler_engine.engine.core import Batcher, Occupancy
from doppler_engine.engine.hot_swap import HotSwapper
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.engine.machine import Machine
from doppler_engine.engine.sample import Sample
from doppler_engine.errors import DopplerError, RunError, refuse
from doppler_engine.loading.model_cache import Residence
from doppler_engine.loading.resolve import Setup, prepare
from doppler_engine.server.intake import Intake, base_name, model_digest, model_names
from doppler_engine.server.jobs import ClientRequest, ServerJob, StoppedError, Update, scoring_machine

if TYPE_CHECKING:
    from doppler_engine.artifacts.adapters.bundle import Bundle


class Load(NamedTuple):
    occupancy: Occupancy
    totals: dict[str, int]  # since the start


class Service:
    """`models`, `prepare` and `fetch_bundle` are for any thread. All else is for one thread at a time."""

    def __init__(self, config: InferenceConfig, server: ServerConfig) -> None:
        self._server = server
        self._scorer: Machine | None = None
        self._earlier: Counter[str] = Counter()  # the totals of plans that were replaced
        with ExitStack() as resources:
            self._residence = resources.enter_context(closing(Residence()))
            resources.callback(self._close_scorer)
            setup = prepare(config, self._residence)
            if server.max_top_logprobs > setup.spec.vocabulary:
                raise refuse("server.max_top_logprobs", f"the model has only {setup.spec.vocabulary} tokens")
            self.tokenizer, self._name = setup.tokenizer, server.model_name
            if self._name == "auto":
                self._name = setup.decisions.note("server.model_name", base_name(config.model.source), "its source")
            self._intake = Intake(setup, server)
            self._swapper = HotSwapper(config.hot_swap) if config.hot_swap else None
            self._manifest = config.hot_swap and config.hot_swap.manifest
            if config.hot_swap and not self._manifest:
                raise refuse("hot_swap.manifest", "is null, but a server swaps only to the manifest that is named here")
            model_names(self._name, list(setup.adapters.named))
            # The plan finds as many alternatives as any request may ask for.
            sampling = replace(setup.sampling, top_logprobs=server.max_top_logprobs)
            self._load(replace(setup, config=replace(setup.config, sampling=sampling)))
            self._digest = model_digest(self._model, self._residence.digests)
            if self._manifest:
                self.swap(self.fetch_bundle())
            self._resources = resources.pop_all()

    def _load(self, setup: Setup) -> None:
        self._model = LoadedModel(setup, self._residence)
        if self._server.score_prompts:
            try:
                self._scorer = scoring_machine(setup, self._residence)
            except RunError as error:
                raise RunError(f"{error}; server.score_prompts=false needs less memory") from error

    @property
    def models(self) -> list[str]:
        return list(model_names(self._name, list(self._model.setup.adapters.named)))

    def prepare(self, request: ClientRequest) -> ServerJob:
        """The job keeps the adapters that it gets here, whatever is swapped in later."""
        setup = self._model.setup
        return self._intake.job(request, setup, model_names(self._name, list(setup.adapters.named)), self._digest)

    @property
    def can_swap(self) -> bool:
        return bool(self._manifest)

    def fetch_bundle(self) -> "Bundle":
        assert self._swapper
        assert self._manifest
        return self._swapper.fetch(self._manifest)

    def swap(self, bundle: "Bundle") -> None:
        assert self._swapper
        model_names(self._name, [adapter.name for adapter in bundle.adapters])
        self._swapper.apply(bundle, self._model)
        if self._scorer:
            self._scorer.batcher.hold([])

    @property
    def _batchers(self) -> list[Batcher]:
        return [self._model.batcher, *([self._scorer.batcher] if self._scorer else [])]

    def _shares(self, job: ServerJob) -> list[tuple[Batcher, list[Sample[Any]]]]:
        return list(zip(self._batchers, ([*job.completions], [*job.scored]), strict=False))

    def start(self, job: ServerJob) -> None:
        """After a failure, as when its adapters do not fit the device, nothing of it has started."""
        with ExitStack() as started:
            for batcher, samples in self._shares(job):
                for sample in samples:
                    batcher.add(sample)
                    started.callback(batcher.drop, [sample])
            started.pop_all()

    def drop(self, job: ServerJob) -> None:
        for batcher, samples in self._shares(job):
            batcher.drop(samples)

    @property
    def is_busy(self) -> bool:
        return any(batcher.is_busy for batcher in self._batchers)

    def step(self, jobs: list[ServerJob]) -> None:
        """Generating and scoring take turns. After an error, `restart` must follow."""
        for batcher in self._batchers:
            if batcher.is_busy:
                batcher.advance()
        for batcher, samples in (share for job in jobs for share in self._shares(job)):
            if failed := next((sample for sample in samples if sample.failure), None):
                batcher.give_up(failed)

    def restart(self) -> None:
        """New plans and empty caches, over the same weights and adapters. Every job is gone."""
        self._earlier = Counter(self.load.totals)
        self._close_scorer()
        self._model.batcher.stop("it has been replaced")
        self._load(self._model.setup)

    @property
    def load(self) -> Load:
        totals = self._earlier.copy()
        for meter in (batcher.meter for batcher in self._batchers):
            totals.update(meter.counts(), decode_steps=meter.decode_steps, decode_rows=meter.decode_rows)
        each = [batcher.occupancy for batcher in self._batchers]
        return Load(Occupancy(*map(sum, zip(*each, strict=True))), dict(totals))

    def _close_scorer(self) -> None:
        scorer, self._scorer = self._scorer, None
        if scorer:
            scorer.close()

    def close(self) -> None:
        self._resources.close()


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
