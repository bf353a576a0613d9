"""Plots and their axes, in the coordinates of an SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median
from typing import Any, Literal

from doppler_engine.experiments.report.metrics import Metric, PlotPoint, plot_points
from doppler_engine.experiments.values import (
    SEED,
    Labels,
    TableRow,
    evenly,
    grouped,
    head,
    is_number,
    number_text,
    order,
    value_text,
)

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
    return [head(text.replace("\n", "↵"), _LABEL_LENGTH) for text in texts]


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


MOST_SERIES = 8
MOST_QUALITY_POINTS = 1000
MOST_COST_POINTS = 150
_MOST_JOINED_POINTS = 30
_WIDTH, _TOP, _BOTTOM, _RIGHT = 300, 8, 178, 292
_CHARACTER_WIDTH = 6.4


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    low: float
    high: float
    tip: str


@dataclass(frozen=True)
class Series:
    colour: int
    marks: list[Mark]
    is_joined: bool


@dataclass(frozen=True)
class Plot:
    metric: Metric
    series: list[Series]
    left_out: int
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_y_log: bool
    slants_labels: bool
    left: float
    height: float
    width: int = _WIDTH
    right: int = _RIGHT
    bottom: int = _BOTTOM


class Panel:
    """The plots against one key. They share an axis and a legend: a series for each combination of the other keys."""

    def __init__(self, key: str, keys: Sequence[str], rows: Sequence[TableRow]) -> None:
        self.key = key
        self.others = [other for other in keys if other not in (key, SEED)]
        self._labels = Labels(rows, keys)
        self._settings = grouped(rows, [key, *self.others])
        values = [row.get(key) for row in rows]
        self._axis = categorical_axis(values) if key == SEED else key_axis(values)
        combinations = [group[0] for group in grouped(rows, self.others)]
        self.is_scatter = len(combinations) > MOST_SERIES
        named = [] if self.is_scatter or len(combinations) == 1 else combinations
        self.legend = [self._label(row, self.others) for row in named]
        self._colours = {self._combination(row): colour for colour, row in enumerate(named)}

    def plots(self, metrics: Sequence[Metric]) -> list[Plot]:
        """A constant is not plotted."""
        measured = ((metric, plot_points(self._settings, metric)) for metric in metrics)
        return [self._plot(metric, points) for metric, points in measured if len({each.mean for each in points}) > 1]

    def _plot(self, metric: Metric, points: list[PlotPoint]) -> Plot:
        # Thinning by rank keeps the best and the worst.
        ranked = sorted(points, key=lambda point: point.mean)
        shown = evenly(ranked, MOST_QUALITY_POINTS if metric.is_quality else MOST_COST_POINTS)
        low, high = min(point.low for point in shown), max(point.high for point in shown)
        y_axis = metric_axis([point.mean for point in shown], low, high)
        left = _left_margin(y_axis)
        label_width = _CHARACTER_WIDTH * max(len(text) for _, text in self._axis.ticks)
        slants = self._axis.kind == "categorical" and (label_width + 6) * len(self._axis.ticks) > _RIGHT - left
        if slants:
            left = max(left, 0.7 * label_width)
        return Plot(
            metric=metric,
            series=self._series(shown, y_axis, left),
            left_out=len(points) - len(shown),
            x_title=self.key + (" (log scale)" if self._axis.kind == "log" else ""),
            x_ticks=[(_x(place, left), text) for place, text in self._axis.ticks],
            y_ticks=[(_y(place), text) for place, text in y_axis.ticks],
            is_y_log=y_axis.kind == "log",
            slants_labels=slants,
            left=round(left, 1),
            height=round(_BOTTOM + 42 + slants * 0.65 * label_width),
        )

    def _series(self, points: list[PlotPoint], y_axis: Axis, left: float) -> list[Series]:
        marks = defaultdict(list)
        for point in points:
            colour = self._colours.get(self._combination(point.setting), 0)
            # Series stand a little apart, so that equal values do not hide one another.
            shift = 3 * (colour - (len(self.legend) - 1) / 2) if self.legend else 0
            x = round(_x(self._axis.place(point.setting.get(self.key)), left) + shift, 1)
            y, low, high = (_y(y_axis.place(value)) for value in (point.mean, point.low, point.high))
            marks[colour].append(Mark(x, y, low, high, self._tip(point)))
        may_join = self._axis.kind != "categorical" and not self.is_scatter
        return [
            Series(colour, sorted(own, key=lambda mark: mark.x), may_join and len(own) <= _MOST_JOINED_POINTS)
            for colour, own in sorted(marks.items())
        ]

    def _combination(self, row: TableRow) -> tuple[object, ...]:
        return tuple(order(row.get(key)) for key in self.others)

    def _tip(self, point: PlotPoint) -> str:
        interval = f", {number_text(point.low, 3)} to {number_text(point.high, 3)}" if point.interval else ""
        source = f"{len(point.jobs)} jobs" if point.jobs[1:] else f"job {point.jobs[0]}"
        return f"{number_text(point.mean)}{interval} ({source})\n{self._label(point.setting, [self.key, *self.others])}"

    def _label(self, row: TableRow, keys: Sequence[str]) -> str:
        return self._labels.settings({key: row.get(key) for key in keys})


def panels(keys: Sequence[str], complete: Sequence[TableRow]) -> list[Panel]:
    plotted = [key for key in keys if key != SEED] or keys
    return [Panel(key, keys, complete) for key in plotted] if complete else []


def curve_plot(name: str, x_title: str, curves: Mapping[str, Sequence[tuple[float, float]]]) -> Plot:
    """Curves of (x, y) points, coloured in their order. A long one is thinned."""
    shown = {label: evenly(points, MOST_QUALITY_POINTS) for label, points in curves.items() if points}
    xs, ys = zip(*(point for points in shown.values() for point in points), strict=True)
    x_axis, y_axis = linear_axis(min(xs), max(xs)), metric_axis(ys, min(ys), max(ys))
    left = _left_margin(y_axis)

    def mark(label: str, x: float, y: float) -> Mark:
        height = _y(y_axis.place(y))
        return Mark(_x(x_axis.place(x), left), height, height, height, f"{number_text(y)} ({label}, {x_title} {x:g})")

    return Plot(
        metric=Metric(name),
        series=[
            Series(colour, [mark(label, *point) for point in points], is_joined=True)
            for colour, (label, points) in enumerate(shown.items())
        ],
        left_out=0,
        x_title=x_title,
        x_ticks=[(_x(place, left), text) for place, text in x_axis.ticks],
        y_ticks=[(_y(place), text) for place, text in y_axis.ticks],
        is_y_log=y_axis.kind == "log",
        slants_labels=False,
        left=round(left, 1),
        height=_BOTTOM + 42,
    )


def _left_margin(y_axis: Axis) -> float:
    return max(36, 12 + _CHARACTER_WIDTH * max(len(text) for _, text in y_axis.ticks))


def _x(place: float, left: float) -> float:
    return round(left + place * (_RIGHT - left), 1)


def _y(place: float) -> float:
    return round(_BOTTOM - place * (_BOTTOM - _TOP), 1)
