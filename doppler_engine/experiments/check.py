"""What can be known about a valid config without touching the model. Slow imports are made only if needed."""

from doppler_engine.config.root import Config
from doppler_engine.config.sections import CompletionConfig, ScoreConfig
from doppler_engine.errors import InputError
from doppler_engine.tasks.network.config import ExpertsConfig


def check_device(config: Config) -> None:
    if config.backend.name == "wgpu" or (config.kernels and config.kernels.name == "wgsl"):
        from doppler_engine.loading.devices import ONLY_RANK, Decisions, resolve_device

        resolve_device(config, Decisions(), ONLY_RANK)


def check_input(*configs: Config) -> None:
    _check_records(*configs)
    _check_questions(*configs)
    _check_training_data(*configs)
    _check_forms(*configs)
    _check_references(*configs)
    _check_energy_input(*configs)


def _check_records(*configs: Config) -> None:
    """Each prompts file is read once for each way in which it is used. A list can only lack its `expected`."""
    tasks = [config.task for config in configs if isinstance(config.task, CompletionConfig | ScoreConfig)]
    uses = {(task.name, task.prompts, getattr(task, "match", None)): task for task in tasks}
    for (_, prompts, match), task in uses.items():
        if isinstance(prompts, str) or match:
            from doppler_engine.tasks.data import RecordSource

            RecordSource(task)


def _check_questions(*configs: Config) -> None:
    for task in dict.fromkeys(config.task for config in configs if isinstance(config.task, ExpertsConfig)):
        from doppler_engine.tasks.network.questions import Questions

        Questions(task)


def _check_training_data(*configs: Config) -> None:
    tasks = [config.task for config in configs if config.task.name == "train"]
    named = {path: key for task in tasks for key, path in (("data", task.data), ("validation", task.validation))}
    for path, key in named.items():
        if isinstance(path, str):
            from doppler_engine.tasks.train.examples import checked_records

            if not sum(1 for _ in checked_records(f"task.{key}", path)):
                raise InputError(f"task.{key}: {path} holds no records")


def _check_forms(*configs: Config) -> None:
    for task in dict.fromkeys(config.task for config in configs if config.task.name == "structured"):
        from doppler_engine.engine.structured import form_of

        form_of(task)


def _check_references(*configs: Config) -> None:
    for task in dict.fromkeys(
        config.task for config in configs if config.task.name == "score" and config.task.reference
    ):
        from doppler_engine.experiments.reference import reference_run

        reference_run(task)


def _check_energy_input(*configs: Config) -> None:
    for task in dict.fromkeys(config.task for config in configs if config.task.name == "energy"):
        if task.problem.name == "row_head":
            from doppler_engine.tasks.energy.head_files import read_input

            read_input(task.problem, task.dtype)
