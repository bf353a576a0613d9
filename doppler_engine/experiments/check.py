"""`doppler check`: what can be known about a valid config without touching the model."""

from doppler_engine.config.views import Config


def check_without_model(config: Config) -> None:
    """The imports are slow, so each is made only if the config needs it."""
    if config.backend.name == "wgpu" or config.kernels.name == "wgsl":
        from doppler_engine.runtime.decisions import Decisions
        from doppler_engine.runtime.devices import resolve_device

        resolve_device(config, Decisions())
    if config.task.name == "generate" and isinstance(config.task.prompts, str):
        from doppler_engine.runtime.prompts import checked_record
        from doppler_engine.tasks.generate import task_records

        for origin, record in task_records(config.task):
            checked_record(record, origin)
