"""Config values and numbers: how they are told apart, ordered and spelled."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

TableRow = Mapping[str, Any]
T = TypeVar("T")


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
