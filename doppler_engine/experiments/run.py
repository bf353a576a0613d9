"""A run: check everything, load, do the task, and leave a folder."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from doppler_engine.config.load import as_loaded
from doppler_engine.config.root import Config
from doppler_engine.config.save import config_yaml
from doppler_engine.config.sections import OutputConfig
from doppler_engine.engine.results import Row
from doppler_engine.errors import RunError
from doppler_engine.experiments.peak_memory import PeakMemory
from doppler_engine.experiments.probe_files import DiagnosticsFiles
from doppler_engine.experiments.receipt import Receipt, broken_off, completed
from doppler_engine.experiments.store import (
    CONFIG,
    METRICS,
    METRICS_VERSION,
    PARTIAL_RECEIPT,
    PARTIAL_RESULTS,
    RECEIPT,
    RESULTS,
    ResultsWriter,
    output_path,
    read_results,
)
from doppler_engine.experiments.workbench import Ready, Workbench
from doppler_engine.storage import write_json, write_text


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of metrics.json and results.jsonl."""

    dir: Path
    metrics: dict[str, Any]

    @cached_property
    def results(self) -> list[Any]:
        """An object for each line, with its fields: a `Result`, or for task=score a `Score`, and so on."""
        return list(read_results(self.dir / RESULTS))


class Watcher:
    """Sees a run as it goes. This one shows nothing."""

    def started(self, device: str, remaining: range, folder: Path) -> None: ...

    def text(self, piece: str) -> None: ...

    def result(self, result: Row) -> None: ...


def run(config: Config) -> Run:
    """Do what `doppler run` does. What `auto` decides goes to the `doppler_engine` logger."""
    return run_watched(config, Watcher())


def run_watched(config: Config, watcher: Watcher) -> Run:
    config = as_loaded(config)
    path = output_path(config, "runs")
    with closing(Workbench()) as bench:
        return record(bench, config, path, watcher, lambda receipt: 0)


def record(bench: Workbench, config: Config, path: Path, watcher: Watcher, salvage: Callable[[Receipt], int]) -> Run:
    """`salvage` may amend the new receipt before anything is written, and says how many partial results stay."""
    with closing(PeakMemory()) as peak_memory:
        ready = bench.ready(replace(config, output=OutputConfig(str(path))))
        kept = salvage(ready.receipt)
        with closing(ResultsWriter(path, continues=kept > 0)) as results:
            device = ready.receipt["device"]["name"]
            diagnostics = DiagnosticsFiles(path, ready.observer, device)
            try:
                write_json(path / PARTIAL_RECEIPT, ready.receipt)
                write_text(path / CONFIG, config_yaml(ready.task.config))
                watcher.started(device, remaining := range(kept, ready.task.sample_count), path)
                ready.task.recall(read_results(path / PARTIAL_RESULTS))
                for event in ready.task.run(remaining, path):
                    if isinstance(event, str):
                        watcher.text(event)
                    else:
                        results.append(event)
                        watcher.result(event)
                # Records are read as the run goes, so these results would be of neither version.
                if changes := bench.altered(file for file in ready.receipt["files"] if file["role"] == "input"):
                    raise RunError(f"an input was edited during the run: {changes[0]}")
                diagnostics.publish()
                diagnostics.write_trace()
                results.publish()
                for name, text in ready.task.documents(read_results(path / RESULTS)).items():
                    write_text(path / name, text)
                metrics = _metrics(ready, path, kept, peak_memory.so_far())
                write_json(path / METRICS, metrics)
                receipt = completed(ready.receipt, path)
            except BaseException as error:
                with suppress(RunError):  # the disk may be what failed, and the first error says more
                    reason = str(error) or type(error).__name__
                    _close_with(
                        path,
                        broken_off(ready.receipt, "failed" if isinstance(error, Exception) else "interrupted", reason),
                    )
                    diagnostics.write_trace()
                raise
            _close_with(path, receipt)
    return Run(path, metrics)


def _close_with(path: Path, receipt: Receipt) -> None:
    write_json(path / RECEIPT, receipt)
    with suppress(OSError):  # the receipt stands, and is read first
        (path / PARTIAL_RECEIPT).unlink(missing_ok=True)


def _metrics(ready: Ready, path: Path, kept: int, peak_host_bytes: int) -> dict[str, Any]:
    return {
        "format_version": METRICS_VERSION,
        "samples": ready.task.sample_count,
        **ready.task.metrics(read_results(path / RESULTS)),
        "resumed_samples": kept,
        "peak_host_bytes": peak_host_bytes,
    }
