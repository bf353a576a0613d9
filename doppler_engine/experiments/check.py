"""What can be known about a valid config without touching the model. Slow imports are made only if needed."""

from doppler_engine.config.views import Config


def check_device(config: Config) -> None:
    if config.backend.name == "wgpu" or config.kernels.name == "wgsl":
        from doppler_engine.runtime.decisions import Decisions
        from doppler_engine.runtime.devices import ONLY_WORKER, resolve_device

        resolve_device(config, Decisions(), ONLY_WORKER)


def check_records(config: Config) -> None:
    if config.task.name != "bench" and isinstance(config.task.prompts, str):
        from doppler_engine.tasks.source import RecordSource

        RecordSource(config.task)
