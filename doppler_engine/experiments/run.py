"""A run: check everything, load, do the task, and leave a folder."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from doppler_engine.config.load import config_yaml
from doppler_engine.config.root import Config
from doppler_engine.config.sections import OutputConfig
from doppler_engine.engine.probes.observer import Observer
from doppler_engine.engine.results import Row
from doppler_engine.errors import RunError, refuse
from doppler_engine.experiments import store
from doppler_engine.experiments.probe_files import DiagnosticsFiles
from doppler_engine.experiments.receipt import Receipt, altered_files, broken_off, open_receipt
from doppler_engine.loading.devices import Decisions
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.storage import version_of, write_json, write_text
from doppler_engine.tasks.task import RunContext, Task, task_class

_MEMORY_POLL_SECONDS = 0.02
# Locks the folder for a run, and says how many of its partial results stay. It may amend the new receipt.
Claim = Callable[[Receipt], AbstractContextManager[int]]


class Watcher:
    """Sees a run as it goes. This one shows nothing."""

    def started(self, device: str, remaining: range, folder: Path) -> None: ...

    def text(self, piece: str) -> None: ...

    def result(self, result: Row) -> None: ...


class Ready(NamedTuple):
    task: Task[Any]
    observer: Observer | None
    receipt: Receipt


def get_ready(models: ModelCache, config: Config[Any]) -> Ready:
    """Check everything, then load."""
    if config.hot_swap:
        raise refuse("hot_swap", "is for an Engine or a server; a run lists what it uses in `adapters`")
    if config.server:
        raise refuse("server", "is for `doppler serve`; remove it, or add the override '~server'")
    models.begin_run()
    task = task_class(config).create(config, RunContext(models, Decisions(), store.open_moved))
    loaded = task.load()
    return Ready(task, loaded.observer, open_receipt(config, task, loaded))


def run_anew(config: Config[Any], watcher: Watcher, models: ModelCache) -> store.StoredRun:
    path = store.output_path(config, "runs")

    @contextmanager
    def claim(receipt: Receipt) -> Iterator[int]:
        with store.locked_empty(path):
            yield 0

    return record(models, config, path, watcher, claim)


def record(models: ModelCache, config: Config[Any], path: Path, watcher: Watcher, claim: Claim) -> store.StoredRun:
    with _peak_memory() as peak_bytes:
        task, observer, receipt = get_ready(models, replace(config, output=OutputConfig(str(path))))
        row_class = task.row_class(task.config.task)
        with claim(receipt) as kept, closing(store.ResultsWriter(path, continues=kept > 0)) as results:
            diagnostics = DiagnosticsFiles(path, observer, receipt["device"]["name"])
            try:
                write_json(path / store.PARTIAL_RECEIPT, receipt)
                write_text(path / store.CONFIG, config_yaml(task.config))
                watcher.started(receipt["device"]["name"], remaining := range(kept, task.sample_count), path)
                task.recall(store.read_results(path / store.PARTIAL_RESULTS, row_class))
                for event in task.run(remaining, path):
                    if isinstance(event, str):
                        watcher.text(event)
                    else:
                        results.append(event)
                        watcher.result(event)
                # Records are read as the run goes, so these results would be of neither version.
                if changes := altered_files((file for file in receipt["files"] if file["role"] == "input"), models):
                    raise RunError(f"an input was edited during the run: {changes[0]}")
                diagnostics.publish()
                diagnostics.write_trace()
                results.publish()
                for name, text in task.documents(store.read_results(path / store.RESULTS, row_class)).items():
                    write_text(path / name, text)
                metrics = {"format_version": version_of("metrics"), "samples": task.sample_count}
                metrics |= task.metrics(store.read_results(path / store.RESULTS, row_class))
                write_json(path / store.METRICS, metrics | {"resumed_samples": kept, "peak_host_bytes": peak_bytes()})
                receipt = store.completed(receipt, path)
            except BaseException as error:
                with suppress(RunError):  # the disk may be what failed, and the first error says more
                    _close_with(path, broken_off(receipt, error))
                    diagnostics.write_trace()
                raise
            _close_with(path, receipt)
    run = store.StoredRun(path)
    run.config = task.config
    return run


def _close_with(path: Path, receipt: Receipt) -> None:
    write_json(path / store.RECEIPT, receipt)
    with suppress(OSError):  # the receipt stands, and is read first
        (path / store.PARTIAL_RECEIPT).unlink(missing_ok=True)


@contextmanager
def _peak_memory() -> Iterator[Callable[[], int]]:
    """The process's, within the block. The system's own figure covers the process's whole life."""
    process, stopped, peak = psutil.Process(), threading.Event(), 0

    def so_far() -> int:
        nonlocal peak
        return (peak := max(peak, process.memory_info().rss))

    def watch() -> None:
        while not stopped.wait(_MEMORY_POLL_SECONDS):
            so_far()

    threading.Thread(target=watch, name="doppler-memory", daemon=True).start()
    try:
        yield so_far
    finally:
        stopped.set()
