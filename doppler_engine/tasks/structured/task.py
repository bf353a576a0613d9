"""What a constraint adds to a run of prompts."""

from pathlib import Path

from doppler_engine.config.root import Config
from doppler_engine.engine.results import StructuredResult
from doppler_engine.tasks.generate.task import GenerateTask
from doppler_engine.tasks.structured.config import StructuredConfig
from doppler_engine.tasks.task import RunContext


class StructuredTask(GenerateTask):
    row = StructuredResult

    def __init__(self, config: Config[StructuredConfig], context: RunContext) -> None:
        super().__init__(config, context)
        if isinstance(config.task.schema, str):
            self.inputs += (Path(config.task.schema),)

    @classmethod
    def progress(cls, row: StructuredResult) -> tuple[str | None, str | None]:
        return None, None if row.valid else f"not valid: {row.error}"
