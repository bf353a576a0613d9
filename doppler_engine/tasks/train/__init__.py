"""task=train: train a LoRA adapter."""

from doppler_engine.config.root import TaskSpec
from doppler_engine.engine.records import TRAINING_RECORD
from doppler_engine.errors import InputError
from doppler_engine.tasks.data.records import checked_records
from doppler_engine.tasks.train.config import TrainConfig


def _check_input(task: TrainConfig, open_run: object) -> None:
    for key, path in (("task.data", task.data), ("task.validation", task.validation)):
        if isinstance(path, str) and not sum(1 for _ in checked_records(key, path, TRAINING_RECORD)):
            raise InputError(f"{key}: {path} holds no records")


SPEC = TaskSpec(
    config=TrainConfig,
    schema="task.train.json",
    sections=("model", "kernels"),
    task=f"{__name__}.task:TrainTask",
    paths=("data", "validation", "lora.source"),
    check_input=_check_input,
)
