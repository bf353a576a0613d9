"""Config values and numbers: how they are told apart, ordered and spelled."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeGuard, TypeVar

TableRow = Mapping[str, Any]
T = TypeVar("T")
SEED = "seed"
_LABEL_LENGTH = 60
_WORDS = re.compile(r"\{\{.*?\}\}|\w+|\W", re.DOTALL)  # a template's expression is one word
_PLAIN = re.compile(r"[^\s\"]+")


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def order(value: Any) -> tuple[int, float, str]:
    """A sort key, and a hashable identity: 1 and 1.0 share one, but 1, "1" and true do not."""
    return (0, value, "") if is_number(value) else (1, 0, json.dumps(value, sort_keys=True))


def value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False)


def number_text(number: float, digits: int = 4) -> str:
    if isinstance(number, int) or 1000 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    return f"{number:#.{digits}g}".rstrip(".") if number else "0"


def settings_text(row: TableRow, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={head(value_text(row.get(key)), 120)}" for key in keys)


def head(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def tail(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most so many, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure_text(value: float, is_share: bool, *, signed: bool = False) -> str:
    return "+" * (signed and value > 0) + (f"{value:z.3f}" if is_share else number_text(value))


def interval_text(interval: tuple[float, float] | None, is_share: bool, *, signed: bool = False) -> str:
    return " to ".join(figure_text(end, is_share, signed=signed) for end in interval) if interval else "none"


def grouped(rows: Iterable[TableRow], keys: Sequence[str]) -> list[list[TableRow]]:
    """The rows that agree on `keys`, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(order(row.get(key)) for key in keys)].append(row)
    return list(groups.values())


def shared_ends(texts: Sequence[str]) -> tuple[int, int]:
    """How many characters all of them start with, and how many others they all end with, in whole words."""
    words = [_WORDS.findall(text) for text in texts]
    start = _shared_start(words)
    end = _shared_start([each[len(start) :][::-1] for each in words])
    return sum(map(len, start)), sum(map(len, end))


def _shared_start(lists: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))]


class Labels:
    """Short names for swept values, each on one line. Long texts, such as prompts, lose the ends that they share."""

    def __init__(self, rows: Sequence[TableRow], keys: Sequence[str]) -> None:
        self._names: dict[tuple[str, object], str] = {}
        for key in keys:
            values = [group[0].get(key) for group in grouped(rows, [key])]
            self._names |= {(key, order(value)): name for value, name in zip(values, _names(values), strict=True)}

    def value(self, row: TableRow, key: str) -> str:
        return self._names[key, order(row.get(key))]

    def settings(self, settings: TableRow) -> str:
        return " ".join(f"{key}={self.value(settings, key)}" for key in settings)


def _names(values: list[Any]) -> list[str]:
    texts = [value if isinstance(value, str) else value_text(value) for value in values]
    strings = [value for value in values if isinstance(value, str)]
    start, end = shared_ends(strings) if strings[1:] and max(map(len, strings)) > _LABEL_LENGTH else (0, 0)
    names = []
    for value, text in zip(values, texts, strict=True):
        if isinstance(value, str):
            text = "…" * (start > 0) + text[start : len(text) - end] + "…" * (end > 0)
        if len(text) > _LABEL_LENGTH:
            text = head(text, _LABEL_LENGTH // 2 + 1) + text[1 - _LABEL_LENGTH // 2 :]
        is_plain = not isinstance(value, str) or (text.isprintable() and _PLAIN.fullmatch(text))
        names.append(text if is_plain else json.dumps(text, ensure_ascii=False))
    repeated = {name for name, count in Counter(names).items() if count > 1}
    return [f"{name} #{number}" if name in repeated else name for number, name in enumerate(names, start=1)]
