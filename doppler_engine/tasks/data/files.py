"""The rows of a data file, one at a time: JSON Lines, a JSON array, CSV, TSV, text or Parquet."""

import csv
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from doppler_engine.engine.records import located
from doppler_engine.errors import InputError, reading
from doppler_engine.limits import MAX_LINE_CHARACTERS
from doppler_engine.textfile import matching_paths, read_lines, read_pieces

log = logging.getLogger(__name__)

Numbered = Iterator[tuple[int, Any]]

_DELIMITERS = ",;\t"
_LINES_ABOVE_HEADER = 20
_PARQUET_BATCH_ROWS = 256
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class TableLayout:
    """How to read a table. Its header is the first line that has one of the `expected` columns, in any case."""

    expected: Collection[str]

    def names(self, cells: list[str]) -> list[str]:
        return [cell.strip() for cell in cells]

    def refuse_unusable(self, header: list[str], skips_spaces: bool) -> None:
        if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
            raise InputError(f"the column {repeated[0]} appears twice")

    def refuse_unexpected(self, path: Path) -> None:
        """Unless this refuses it, a table with none of the expected columns has its header in its first line."""

    def row(self, cells: dict[str, str]) -> dict[str, Any]:
        return cells


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def matching_files(key: str, patterns: Sequence[str]) -> tuple[Path, ...]:
    """The files that paths, or patterns with a *, name. `key` is the setting that gives them."""
    files: list[Path] = []
    for pattern in patterns:
        if not (found := [path for path in matching_paths(pattern) if path.is_file()]):
            cure = "; for text, use a list or --prompt" * (key == "task.prompts")
            raise InputError(f"{key}: {pattern} is not an existing {', '.join(_READERS)} file{cure}")
        files += found
    for path, count in Counter(files).items():
        if suffix_of(path) not in _READERS:
            kinds = ", ".join(_READERS)
            raise InputError(f"{key}: {path} cannot be read; the kinds of file that can are {kinds}, also as .gz")
        if count > 1:
            raise InputError(f"{key} names {path} twice")
    return tuple(files)


def read_rows(path: Path, columns: TableLayout) -> Numbered:
    """Each with the number of its line, or in Parquet of its row. A row of a text file is a text."""
    return _READERS[suffix_of(path)](path, columns)


def located_rows(files: Sequence[Path], columns: TableLayout) -> Iterator[tuple[str, Any]]:
    """Each with where it stands."""
    for path in files:
        place = f"{path}, {'row' if suffix_of(path) == '.parquet' else 'line'}"
        yield from ((f"{place} {number}", row) for number, row in read_rows(path, columns))


def _lines(path: Path) -> Iterator[str]:
    """Joining files that each begin with a byte-order mark leaves marks at the start of lines."""
    return (line.removeprefix("\ufeff") for line in read_lines(path))


def _read_txt(path: Path, columns: TableLayout) -> Numbered:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            yield number, line.removesuffix("\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated} appears twice")
    return row


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _read_jsonl(path: Path, columns: TableLayout) -> Numbered:
    for number, line in _read_txt(path, columns):
        try:
            row = _JSON.decode(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{path}, line {number}: expected one JSON object on each line ({reason})") from error
        yield number, row


class _JsonStream:
    """A window on a file's text, which holds about one value."""

    def __init__(self, path: Path) -> None:
        self.line = 1
        self._pieces, self._text, self._at = read_pieces(path), "", 0

    def _read_more(self) -> bool:
        piece = next(self._pieces, "")
        self._text, self._at = self._text[self._at :] + piece, 0
        return bool(piece)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is no space; nothing at the end."""
        while True:
            self._advance(space.end() if (space := _SPACE.match(self._text, self._at)) else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def takes(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_LINE_CHARACTERS:
                    raise ValueError(f"{error.msg}, within {MAX_LINE_CHARACTERS:,} characters") from error
                if not self._read_more():
                    raise ValueError(error.msg) from error
            else:
                self._advance(end)
                return value


def _read_json(path: Path, columns: TableLayout) -> Numbered:
    """An array, each of whose rows has the line on which it begins. JSON Lines go by this suffix too."""
    if not (stream := _JsonStream(path)).takes("["):
        if next(_read_txt(path, columns), (0, ""))[1].rstrip().endswith(("{", "[")):
            raise InputError(f"{path} holds one JSON object; save its rows as an array, or one on each line")
        yield from _read_jsonl(path, columns)
        return
    try:
        while not stream.takes("]"):
            yield stream.line, stream.value()
            if not stream.takes(",") and stream.peek() != "]":
                raise ValueError("Expecting a comma or the array's end")
        if stream.peek():
            raise ValueError("more follows the array's end")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {stream.line}: expected a JSON array of records ({error})") from error


def _read_csv(path: Path, columns: TableLayout) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    skipped, dialect, header = _find_header(path, columns)
    with located(f"{path}, line {skipped}"):
        columns.refuse_unusable(header, dialect["skipinitialspace"])
    if dialect["delimiter"] == "\t" and _has_bare_quotes(islice(_lines(path), skipped, None), len(header), dialect):
        log.info("%s has quotes that enclose no cell, so all its quotes are read as text", path)
        dialect["quoting"] = csv.QUOTE_NONE
    rows = csv.reader(islice(_lines(path), skipped, None), strict=True, **dialect)
    number = skipped + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                yield number, _csv_row(header, row, columns)
            number = skipped + rows.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InputError(f"{path}, line {number}: {error}") from error


def _has_bare_quotes(lines: Iterator[str], width: int, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote a TSV file's cells, and data sets such as MNLI do not.

    It is of the second kind if every line is a whole row, and one of them breaks the rules of quoting.
    """
    breaks_rules = False
    for line in filter(str.strip, lines):
        if width == 1 or line.count("\t") != width - 1:
            return False
        if '"' in line and not breaks_rules:
            try:
                next(csv.reader([line], strict=True, **dialect))
            except csv.Error:
                breaks_rules = True
    return breaks_rules


def _find_header(path: Path, columns: TableLayout) -> tuple[int, dict[str, Any], list[str]]:
    """The header's line, dialect and columns. Only titles, which fill one cell, may stand above it."""
    # A header of one column shows no delimiter, and gets the first.
    delimiters = "\t,;" if suffix_of(path) == ".tsv" else _DELIMITERS
    widest, expected = dict.fromkeys(delimiters, 0), set(map(str.lower, columns.expected))
    lone, first = None, list[tuple[int, dict[str, Any], list[str]]]()
    for number, line in enumerate(islice(_lines(path), _LINES_ABOVE_HEADER), start=1):
        readings = []
        for delimiter in delimiters:
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            header = columns.names(next(csv.reader([line], **dialect), []))
            readings.append((number, dialect, header))
            filled = sum(map(bool, header))
            if expected & set(map(str.lower, header)) and widest[delimiter] <= 1:
                if filled > 1:
                    return readings[-1]
                lone = lone or readings[-1]
            widest[delimiter] = max(widest[delimiter], filled)
        if line.strip(_DELIMITERS + " \n"):
            first = first or readings
            if lone and number > lone[0]:  # a lone `Prompt` is a title only if the next line with text is a header
                break
    if lone:
        return lone
    columns.refuse_unexpected(path)
    if not first:
        raise InputError(f"{path}: found no header")
    return max(first, key=lambda reading: len(reading[2]))


def _csv_row(header: list[str], row: list[str], columns: TableLayout) -> dict[str, Any]:
    if any(cell.strip() for cell in row[len(header) :]):
        raise ValueError(
            f"{len(row)} cells under {len(header)} columns; put quotes around text that holds the delimiter"
        )
    if columns.names(row) == header:
        raise ValueError("this row repeats the header, as where two files were joined; remove it")
    return columns.row({name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name})


def _read_parquet(path: Path, columns: TableLayout) -> Numbered:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path} needs pyarrow; run: pip install 'doppler-engine[parquet]'") from error
    number = 0
    with reading(path), path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                for row in batch.to_pylist():
                    yield (number := number + 1), _as_json(row)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            place = f"{path}, after row {number}" if number else path
            raise InputError(f"{place}: this is not a whole Parquet file ({str(error).strip()})") from error


def _as_json(value: Any) -> Any:
    """Dates and decimals become texts. NaN is how pandas writes a null."""
    if isinstance(value, dict):
        return {key: _as_json(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | None) else str(value)


_READERS: dict[str, Callable[[Path, TableLayout], Numbered]] = {
    ".jsonl": _read_jsonl,
    ".csv": _read_csv,
    ".txt": _read_txt,
    ".tsv": _read_csv,
    ".json": _read_json,
    ".parquet": _read_parquet,
}
