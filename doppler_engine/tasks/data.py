"""A task's records, from its list or a .jsonl, .json, .csv or .txt file. Their text is never interpolated."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.config.sections import ShardConfig
from doppler_engine.engine.records import PROMPT_RECORD, Record, RecordKind, expected_of, located
from doppler_engine.errors import InputError
from doppler_engine.limits import MAX_LINE_CHARACTERS
from doppler_engine.textfile import read_lines, read_text

Numbered = Iterator[tuple[int, Any]]

_DELIMITERS = ",;\t"
_LINES_ABOVE_HEADER = 20
_ARRAY_START, _ARRAY_END, _AFTER_ITEM = map(re.compile, (r"\s*\[\s*", r"\]\s*", r"\s*(,\s*|(?=\]))"))


def read_records(path: Path, kind: RecordKind, key: str = "task.prompts") -> Numbered:
    """Each record with the number of its line. `key` is the setting that names the file."""
    reader = _READERS.get(path.suffix.lower())
    if not path.is_file():
        cure = "; for text, use a list or --prompt" * (key == "task.prompts")
        raise InputError(f"{key}: {path} is not an existing {', '.join(_READERS)} file{cure}")
    if reader is None:
        raise InputError(f"{key}: {path} cannot be read; the kinds of file that can are {', '.join(_READERS)}")
    return reader(path, kind)


def _lines(path: Path) -> Iterator[str]:
    """Joining files that each begin with a byte-order mark leaves marks at the start of lines."""
    return (line.removeprefix("\ufeff") for line in read_lines(path))


def _read_txt(path: Path, kind: RecordKind) -> Numbered:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            yield number, line.removesuffix("\n")


def _read_jsonl(path: Path, kind: RecordKind) -> Numbered:
    for number, line in _read_txt(path, kind):
        try:
            record = json.loads(line, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{path}, line {number}: expected one JSON object on each line ({reason})") from error
        yield number, record


def _read_json(path: Path, kind: RecordKind) -> Numbered:
    """An array, each of whose records has the line on which it begins. JSON Lines go by this suffix too."""
    text = read_text(path)
    if not (opening := _ARRAY_START.match(text)):
        yield from _read_jsonl(path, kind)
        return
    decoder, start, line, counted = json.JSONDecoder(object_pairs_hook=_without_repeats), opening.end(), 1, 0
    while not _ARRAY_END.fullmatch(text, start):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, end = decoder.raw_decode(text, start)
            if not (gap := _AFTER_ITEM.match(text, end)):
                raise json.JSONDecodeError("Expecting a comma or the array's end", text, end)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: expected a JSON array of records ({error})") from error
        yield line, record
        start = gap.end()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated} appears twice")
    return record


def _read_csv(path: Path, kind: RecordKind) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    skipped, dialect, header = _find_header(path, kind)
    rows = csv.reader(islice(_lines(path), skipped, None), strict=True, **dialect)
    number = skipped + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                yield number, _csv_record(header, row, kind)
            number = skipped + rows.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InputError(f"{path}, line {number}: {error}") from error


def _find_header(path: Path, kind: RecordKind) -> tuple[int, dict[str, Any], list[str]]:
    """The header's line, dialect and columns. Only titles, which fill one cell, may stand above it."""
    # A header of one column shows no delimiter, and gets the first.
    delimiters = "\t,;" if path.suffix.lower() == ".tsv" else _DELIMITERS
    widest = dict.fromkeys(delimiters, 0)
    lone = None
    for number, line in enumerate(islice(_lines(path), _LINES_ABOVE_HEADER), start=1):
        for delimiter in delimiters:
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            header = _columns(next(csv.reader([line], **dialect), []), kind)
            filled = sum(map(bool, header))
            if set(kind.text_columns) & set(header) and widest[delimiter] <= 1:
                if filled > 1:
                    with located(f"{path}, line {number}"):
                        _refuse_unusable(header, dialect)
                    return number, dialect, header
                lone = lone or (number, dialect, header)
            widest[delimiter] = max(widest[delimiter], filled)
        # A lone `Prompt` is a title only if the next line that holds anything is a header.
        if lone and number > lone[0] and line.strip(_DELIMITERS + " \n"):
            break
    if lone:
        return lone
    raise InputError(f"{path}: found no header with a `{'` or `'.join(kind.text_columns)}` column")


def _columns(cells: list[str], kind: RecordKind) -> list[str]:
    names = (cell.strip() for cell in cells)
    return [name.lower() if name.lower() in kind.text_columns + kind.other_columns else name for name in names]


def _refuse_unusable(header: list[str], dialect: dict[str, Any]) -> None:
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"the column {repeated[0]} appears twice")
    if "continuation" in header and dialect["skipinitialspace"]:
        raise InputError("a continuation's leading space counts; put none in the header")
    if "adapters" in map(str.lower, header):
        raise InputError("`adapters` is a list, which a cell cannot hold; use a .jsonl file, or rename the column")


def _csv_record(header: list[str], row: list[str], kind: RecordKind) -> dict[str, Any]:
    """Columns that the kind of record does not know become metadata."""
    if any(cell.strip() for cell in row[len(header) :]):
        raise ValueError(
            f"{len(row)} cells under {len(header)} columns; put quotes around text that holds the delimiter"
        )
    if _columns(row, kind) == header:
        raise ValueError("this row repeats the header, as where two files were joined; remove it")
    cells = {name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name}
    record: dict[str, Any] = {name: cells.pop(name) for name in kind.text_columns + kind.other_columns if name in cells}
    for name in kind.text_columns:
        if name in record and not record[name].strip():
            raise ValueError(f"the {name} is empty")
    for name in ("id", "stream"):
        if value := record.pop(name, "").strip():
            record[name] = int(value) if name == "stream" and value.isdecimal() else value
    return record | ({"metadata": cells} if cells else {})


_READERS: dict[str, Callable[[Path, RecordKind], Numbered]] = {
    ".jsonl": _read_jsonl,
    ".csv": _read_csv,
    ".txt": _read_txt,
    ".tsv": _read_csv,
    ".json": _read_json,
}


class SourceRecord(NamedTuple):
    origin: str
    number: int  # in the whole file, whatever the shard
    record: Record


class RecordSource:
    """Making one checks the form of every record. A file is read again on each pass, and not kept in memory."""

    def __init__(
        self,
        prompts: tuple[str, ...] | str,
        kind: RecordKind,
        shard: ShardConfig | None,
        check: Callable[[Record], object] = lambda record: None,
    ) -> None:
        self._prompts, self._kind = prompts, kind
        self.files = (Path(prompts),) if isinstance(prompts, str) else ()
        ids: set[str | int] = set()
        for origin, number, record in self._entries(0, None):
            if (name := record.get("id", number)) in ids:
                raise InputError(f"{origin}: an earlier record has the id {name!r} too")
            ids.add(name)
            with located(origin):
                check(record)
        if not ids:
            raise InputError(f"{prompts} holds no prompts")
        index, count = (shard.index, shard.count) if shard else (0, 1)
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


def prompt_source(task: Any) -> RecordSource:
    """For a section with `prompts`, `match` and perhaps `shard`."""
    return RecordSource(task.prompts, PROMPT_RECORD, getattr(task, "shard", None), partial(expected_of, task.match))


def check_prompts(task: Any, open_run: object) -> None:
    prompt_source(task)


def checked_records(key: str, path: str, kind: RecordKind) -> Iterator[tuple[str, Record]]:
    """Each with where it stands. `key` is the setting that names the file."""
    for line, record in read_records(Path(path), kind, key):
        with located(origin := f"{path}, line {line}"):
            checked = kind.checked(record)
        yield origin, checked
