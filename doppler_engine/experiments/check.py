"""What can be known about a valid config without touching the model. Slow imports are made only if needed."""

from doppler_engine.config.network_views import ExpertsTask
from doppler_engine.config.root import Config
from doppler_engine.config.views import CompletionTask, ScoreTask


def check_device(config: Config) -> None:
    if config.backend.name == "wgpu" or config.kernels.name == "wgsl":
        from doppler_engine.runtime.decisions import Decisions
        from doppler_engine.runtime.devices import ONLY_WORKER, resolve_device

        resolve_device(config, Decisions(), ONLY_WORKER)


def check_input(*configs: Config) -> None:
    _check_records(*configs)
    _check_questions(*configs)
    _check_forms(*configs)
    _check_references(*configs)


def _check_records(*configs: Config) -> None:
    """Each prompts file is read once for each way in which it is used."""
    tasks = [config.task for config in configs if isinstance(config.task, CompletionTask | ScoreTask)]
    for task in {
        (task.name, task.prompts, getattr(task, "match", None)): task for task in tasks if isinstance(task.prompts, str)
    }.values():
        from doppler_engine.tasks.source import RecordSource

        RecordSource(task)


def _check_questions(*configs: Config) -> None:
    for task in dict.fromkeys(config.task for config in configs if isinstance(config.task, ExpertsTask)):
        from doppler_engine.tasks.network.questions import Questions

        Questions(task)


def _check_forms(*configs: Config) -> None:
    for task in dict.fromkeys(config.task for config in configs if config.task.name == "structured"):
        from doppler_engine.runtime.constraint import form_of

        form_of(task)


def _check_references(*configs: Config) -> None:
    for task in dict.fromkeys(
        config.task for config in configs if config.task.name == "score" and config.task.reference
    ):
        from doppler_engine.experiments.reference import reference_run

        reference_run(task)
