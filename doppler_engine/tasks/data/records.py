"""Records in a task's own terms, such as `prompt` and `expected`, from its list or from files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.config.paths import INTERVENTION_PATHS, absolute
from doppler_engine.config.sections import ShardConfig
from doppler_engine.config.tree import holders
from doppler_engine.engine.records import PROMPT_RECORD, Record, RecordKind, are_entries, expected_of, located
from doppler_engine.errors import InputError
from doppler_engine.tasks.data.files import Numbered, TableLayout, located_rows, matching_files, read_rows


@dataclass(frozen=True)
class RecordLayout(TableLayout):
    """Columns that the kind of record does not know become metadata."""

    kind: RecordKind

    @classmethod
    def of(cls, kind: RecordKind) -> "RecordLayout":
        return cls(kind.text_columns, kind)

    @property
    def _known(self) -> tuple[str, ...]:
        return self.kind.text_columns + self.kind.other_columns

    def names(self, cells: list[str]) -> list[str]:
        return [name.lower() if name.lower() in self._known else name for name in super().names(cells)]

    def refuse_unusable(self, header: list[str], skips_spaces: bool) -> None:
        super().refuse_unusable(header, skips_spaces)
        if "continuation" in header and skips_spaces:
            raise InputError("a continuation's leading space counts; put none in the header")
        if "adapters" in map(str.lower, header):
            raise InputError("`adapters` is a list, which a cell cannot hold; use a .jsonl file, or rename the column")

    def refuse_unexpected(self, path: Path) -> None:
        raise InputError(f"{path}: found no header with a `{'` or `'.join(self.expected)}` column")

    def row(self, cells: dict[str, str]) -> dict[str, Any]:
        record: dict[str, Any] = {name: cells.pop(name) for name in self._known if name in cells}
        for name in self.kind.text_columns:
            if name in record and not record[name].strip() and any(name in shape for shape in self.kind.shapes):
                raise ValueError(f"the {name} is empty")
        for name in ("id", "stream"):
            if value := record.pop(name, "").strip():
                record[name] = int(value) if name == "stream" and value.isdecimal() else value
        return record | ({"metadata": cells} if cells else {})


def read_records(path: Path, kind: RecordKind, key: str = "task.prompts") -> Numbered:
    """Each record of one file, with the number of its line. `key` is the setting that names the file."""
    [path] = matching_files(key, [str(path)])
    return read_rows(path, RecordLayout.of(kind))


def count_unique(ids: Callable[[], Iterable[tuple[str, str | int]]], cure: str = "") -> int:
    """`ids` gives each with where it stands. Only their hashes are kept, so a repeat is found in a second pass."""
    hashes = sorted(hash(name) for _, name in ids())
    if suspects := {first for first, second in pairwise(hashes) if first == second}:
        seen = set()
        for origin, name in ids():
            if name in seen:
                raise InputError(f"{origin}: an earlier record has the id {name!r} too{cure}")
            if hash(name) in suspects:
                seen.add(name)
    return len(hashes)


def shard_span(count: int, shard: ShardConfig | None) -> range:
    index, parts = (shard.index, shard.count) if shard else (0, 1)
    return range(count * index // parts, count * (index + 1) // parts)


class SourceRecord(NamedTuple):
    origin: str
    number: int  # in the whole file, whatever the shard
    record: Record


class RecordSource:
    """Making one checks the form of every record. Files are read again on each pass, and not kept in memory."""

    def __init__(
        self,
        prompts: tuple[str, ...] | str,
        kind: RecordKind,
        shard: ShardConfig | None,
        check: Callable[[Record], object] = lambda record: None,
    ) -> None:
        self._prompts, self._kind, self._check = prompts, kind, check
        self.files = matching_files("task.prompts", [prompts]) if isinstance(prompts, str) else ()
        if not (count := count_unique(self._checked_ids)):
            raise InputError(f"{prompts} holds no prompts")
        self._span = shard_span(count, shard)

    def __iter__(self) -> Iterator[SourceRecord]:
        return self._entries(self._span.start, self._span.stop)

    def _checked_ids(self) -> Iterator[tuple[str, str | int]]:
        for origin, number, record in self._entries(0, None):
            with located(origin):
                self._check(record)
            yield origin, record.get("id", number)

    def _entries(self, start: int, stop: int | None) -> Iterator[SourceRecord]:
        for number, (origin, record) in islice(enumerate(self._unchecked()), start, stop):
            with located(origin):
                checked = self._kind.checked(record)
            yield SourceRecord(origin, number, checked)

    def _unchecked(self) -> Iterator[tuple[str, Any]]:
        if self.files:
            layout = RecordLayout.of(self._kind)
            return (
                (origin, _with_paths_from(path.parent, row))
                for path in self.files
                for origin, row in located_rows([path], layout)
            )
        return ((f"task.prompts.{index}", text) for index, text in enumerate(self._prompts))


def _with_paths_from(folder: Path, record: Any) -> Any:
    """As in a config, the source of an intervention is relative to the file that states it."""
    if isinstance(record, dict) and are_entries(record.get("interventions")):
        for key in INTERVENTION_PATHS:
            for _, node, field in holders(record, key):
                if isinstance(node.get(field), str) and node[field]:
                    node[field] = absolute("file", node[field], folder)
    return record


def prompt_source(task: Any) -> RecordSource:
    """For a section with `prompts`, `match` and perhaps `shard`."""
    return RecordSource(task.prompts, PROMPT_RECORD, getattr(task, "shard", None), partial(expected_of, task.match))


def check_prompts(task: Any, open_run: object) -> None:
    prompt_source(task)


def checked_records(key: str, pattern: str, kind: RecordKind) -> Iterator[tuple[str, Record]]:
    """Each with where it stands. `key` is the setting that names the files."""
    for origin, record in located_rows(matching_files(key, [pattern]), RecordLayout.of(kind)):
        with located(origin):
            checked = kind.checked(record)
        yield origin, checked
