"""A task's records: from its list or its file, checked, and cut down to its shard."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.config.views import CompletionConfig, ScoreConfig
from doppler_engine.errors import InputError
from doppler_engine.runtime.prompts import expected_of
from doppler_engine.runtime.records import PROMPT_RECORD, SCORE_RECORD, Record, located
from doppler_engine.tasks.record_files import read_records


class SourceRecord(NamedTuple):
    origin: str
    number: int  # in the whole file, whatever the shard
    record: Record


class RecordSource:
    """Making one checks the form of every record. A file is read again on each pass, and never held in memory."""

    def __init__(self, task: CompletionConfig | ScoreConfig) -> None:
        self._prompts = task.prompts
        self._kind = PROMPT_RECORD if isinstance(task, CompletionConfig) else SCORE_RECORD
        self.files = (Path(task.prompts),) if isinstance(task.prompts, str) else ()
        ids: set[str | int] = set()
        for origin, number, record in self._entries(0, None):
            if (name := record.get("id", number)) in ids:
                raise InputError(f"{origin}: an earlier record has the id {name!r} too")
            ids.add(name)
            if isinstance(task, CompletionConfig):
                with located(origin):
                    expected_of(task, record)
        if not ids:
            raise InputError(f"{task.prompts} holds no prompts")
        index, count = (task.shard.index, task.shard.count) if task.shard else (0, 1)
        self._span = len(ids) * index // count, len(ids) * (index + 1) // count

    def __iter__(self) -> Iterator[SourceRecord]:
        return self._entries(*self._span)

    def _entries(self, start: int, stop: int | None) -> Iterator[SourceRecord]:
        for number, (origin, record) in islice(enumerate(self._unchecked()), start, stop):
            with located(origin):
                checked = self._kind.checked(record)
            yield SourceRecord(origin, number, checked)

    def _unchecked(self) -> Iterator[tuple[str, Any]]:
        if self.files:
            return (
                (f"{self._prompts}, line {line}", record) for line, record in read_records(self.files[0], self._kind)
            )
        return ((f"task.prompts.{index}", text) for index, text in enumerate(self._prompts))
