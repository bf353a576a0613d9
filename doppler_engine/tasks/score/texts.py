"""The records that a score run makes of a data set's rows."""

from collections.abc import Iterator
from typing import NamedTuple

from doppler_engine.config.sections import ShardConfig
from doppler_engine.engine.records import SCORE_RECORD, Record, located
from doppler_engine.errors import InputError
from doppler_engine.tasks.data.dataset import DataRow, Dataset
from doppler_engine.tasks.data.templates import RowTemplate
from doppler_engine.tasks.score.config import ScoreConfig


class TextRecord(NamedTuple):
    origin: str
    record: Record
    counts: dict[str, int]  # those that the config gives


class Texts:
    """Each pass reads and renders them again, and refuses a row that cannot be used."""

    def __init__(self, task: ScoreConfig, seed: int, shard: ShardConfig | None) -> None:
        assert task.data
        sources = {"context": task.context, "text": task.text}
        self._parts = {key: RowTemplate(f"task.{key}", each) for key, each in sources.items() if each is not None}
        sizes = {"words": task.words, "bytes": task.bytes}
        self._counts = {key: RowTemplate.of_expression(f"task.{key}", each) for key, each in sizes.items() if each}
        names = {name for template in self._parts.values() for name in template.names} or SCORE_RECORD.text_columns
        self._dataset = Dataset("task.data", task.data, seed, names)
        self._span = self._dataset.span(shard)
        self.files = self._dataset.location.files

    def __iter__(self) -> Iterator[TextRecord]:
        for row in self._dataset.rows(self._span):
            with located(row.origin):
                text = TextRecord(row.origin, self._record(row), dict(self._counted(row)))
            yield text

    def _record(self, row: DataRow) -> Record:
        parts = {key: template.text(row.fields) for key, template in self._parts.items()}
        if parts.get("text") == "":
            raise InputError("task.text gives an empty text; leave such rows out with task.data.where")
        if "context" in parts:
            parts["continuation"] = parts.pop("text")
        return parts | {"id": row.id} if parts else SCORE_RECORD.checked(row.fields | {"id": row.id})

    def _counted(self, row: DataRow) -> Iterator[tuple[str, int]]:
        for key, template in self._counts.items():
            if type(count := template.value(row.fields)) is not int or count < 1:
                raise InputError(f"{template.key} must give an integer >= 1, not {count!r:.60}")
            yield key, count
