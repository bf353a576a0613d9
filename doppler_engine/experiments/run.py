"""A run: check everything, load, do the task, and leave a folder."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from doppler_engine.config.load import revalidate
from doppler_engine.config.save import config_yaml
from doppler_engine.config.views import Config, Output
from doppler_engine.errors import RunError
from doppler_engine.experiments import folder as files
from doppler_engine.experiments.host_memory import PeakMemory
from doppler_engine.experiments.receipt import METRICS_VERSION, Receipt, Status
from doppler_engine.runtime.loaded_model import LoadedModel
from doppler_engine.runtime.results import Result
from doppler_engine.runtime.setup import Setup, prepare
from doppler_engine.tasks.bench import Bench
from doppler_engine.tasks.generate import Generate
from doppler_engine.tasks.task import Task


@dataclass(frozen=True)
class Run:
    """A finished run: its folder, and the contents of metrics.json and results.jsonl."""

    dir: Path
    metrics: dict[str, Any]

    @cached_property
    def results(self) -> list[Result]:
        return files.read_results(self.dir)


class Watcher:
    """Sees a run as it goes. This one shows nothing."""

    def started(self, device: str, sample_count: int, folder: Path) -> None: ...

    def text(self, piece: str) -> None: ...

    def result(self, result: Result) -> None: ...


def run(config: Config) -> Run:
    """Do what `doppler run` does. What `auto` decides goes to the `doppler_engine` logger."""
    return run_watched(config, Watcher())


def run_watched(config: Config, watcher: Watcher) -> Run:
    revalidate(config)
    path = files.unique_name() if config.output.dir == "auto" else Path(config.output.dir).absolute()
    files.refuse_unusable(path)
    with closing(PeakMemory()) as host_memory:
        setup = prepare(replace(config, output=Output(str(path))))
        task = _make_task(setup)
        with closing(LoadedModel(setup)) as model:
            receipt = Receipt(model, task.input_files)
            with closing(files.RunFolder(path)) as folder:
                try:
                    folder.write_text(files.CONFIG, config_yaml(setup.config))
                    watcher.started(model.plan.device.name, task.sample_count, path)
                    _record_results(task, model, folder, watcher)
                    metrics = _metrics(task, model, host_memory)
                    folder.write_json(files.METRICS, metrics)
                except BaseException as error:
                    status: Status = "failed" if isinstance(error, Exception) else "interrupted"
                    with suppress(RunError):  # the disk may be what failed, and the first error says more
                        folder.write_json(
                            files.RECEIPT, receipt.closed(status, str(error) or type(error).__name__, None)
                        )
                    raise
                folder.write_json(files.RECEIPT, receipt.closed("complete", None, path / files.RESULTS))
    return Run(path, metrics)


def _make_task(setup: Setup) -> Task:
    settings = setup.config.task
    return Generate(setup, settings) if settings.name == "generate" else Bench(setup, settings)


def _record_results(task: Task, model: LoadedModel, folder: files.RunFolder, watcher: Watcher) -> None:
    for event in task.run(model):
        if isinstance(event, str):
            watcher.text(event)
        else:
            folder.append(event)
            watcher.result(event)
    folder.publish_results()


def _metrics(task: Task, model: LoadedModel, host_memory: PeakMemory) -> dict[str, Any]:
    memory = model.plan.memory
    return {
        "format_version": METRICS_VERSION,
        "samples": task.sample_count,
        "load_seconds": model.load_seconds,
        "weight_bytes": memory.weight_bytes,
        "cache_bytes": memory.cache_bytes,
        "peak_device_bytes": memory.device_bytes,
        "peak_host_bytes": host_memory.so_far(),
        **task.metrics(model),
    }
