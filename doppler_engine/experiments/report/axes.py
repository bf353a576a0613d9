"""Axes: where a value lies, from 0 to 1, and which values get a label."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median
from typing import Any, Literal

from doppler_engine.experiments.report.values import evenly, head, is_number, order, value_text

_MOST_CATEGORY_LABELS = 16
_LABEL_LENGTH = 22


@dataclass(frozen=True)
class Axis:
    kind: Literal["linear", "log", "categorical"]
    place: Callable[[Any], float]
    ticks: list[tuple[float, str]]


def key_axis(values: Sequence[Any]) -> Axis:
    if not all(is_number(value) for value in values):
        return categorical_axis(values)
    numbers = sorted(set(values))
    low, high = numbers[0], numbers[-1]
    is_log = low > 0 and high >= 10 * low and median(numbers) < (math.sqrt(low * high) + (low + high) / 2) / 2
    axis = _log_axis(low, high) if is_log else linear_axis(low, high)
    own_ticks = [(axis.place(number), value_text(number)) for number in numbers]
    return Axis(axis.kind, axis.place, own_ticks) if _have_room(own_ticks) else axis


def metric_axis(means: Sequence[float], low: float, high: float) -> Axis:
    """`low` and `high` take in the bars. A bar that ends near zero is no reason for a log scale."""
    return _log_axis(low, high) if low > 0 and max(means) >= 100 * min(means) else linear_axis(low, high)


def categorical_axis(values: Sequence[Any]) -> Axis:
    """Numbers in their order, then other values as they first appear."""
    distinct = sorted({order(value): value for value in values}.values(), key=lambda value: order(value)[:2])
    places = {order(value): (index + 0.5) / len(distinct) for index, value in enumerate(distinct)}
    ticks = list(zip(places.values(), short_labels(distinct), strict=True))
    return Axis("categorical", lambda value: places[order(value)], evenly(ticks, _MOST_CATEGORY_LABELS))


def short_labels(values: Sequence[Any]) -> list[str]:
    """Long values, such as paths, lose the start that they share."""
    texts = [value_text(value) for value in values]
    if max(map(len, texts)) > _LABEL_LENGTH:
        columns = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
        shared = "".join(column[0] for column in columns)
        if cut := max(shared.rfind(separator) for separator in "/-_ ") + 1:
            texts = ["…" + text[cut:] for text in texts]
    return [head(text, _LABEL_LENGTH) for text in texts]


def _have_room(ticks: Sequence[tuple[float, str]]) -> bool:
    width_of_character = 0.027
    return all(
        right - left > width_of_character * (len(left_text) + len(right_text) + 2) / 2
        for (left, left_text), (right, right_text) in pairwise(ticks)
    )


def linear_axis(low: float, high: float) -> Axis:
    if math.isclose(low, high, abs_tol=1e-300):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    least_step, size = (high - low) / 5.5, max(-low, high)
    exponent = math.floor(math.log10(least_step))
    factor = next(factor for factor in (1, 2, 5, 10) if factor * 10.0**exponent >= least_step)
    step, decimals = factor * 10.0**exponent, max(0, -exponent - (factor == 10))
    start, end = low - (high - low) / 16, high + (high - low) / 16

    def place(value: float) -> float:
        return (value - start) / (end - start)

    marks = [index * step for index in range(math.ceil(start / step), math.floor(end / step) + 1)]
    style = f",.{decimals}f" if 1e-4 <= size < 1e7 else f".{math.ceil(math.log10(size)) - exponent + 1}g"
    return Axis("linear", place, [(place(mark), format(mark, style)) for mark in marks])


def _log_axis(low: float, high: float) -> Axis:
    margin = (math.log10(high) - math.log10(low)) / 16
    start, end = math.log10(low) - margin, math.log10(high) + margin

    def place(value: float) -> float:
        return (math.log10(value) - start) / (end - start)

    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1, math.ceil((end - start) / 6))
    marks = [factor * 10.0**power for power in powers for factor in ((1, 3) if end - start < 3 else (1,))]
    return Axis("log", place, [(place(mark), f"{mark:g}") for mark in marks if mark and 0 <= place(mark) <= 1])
