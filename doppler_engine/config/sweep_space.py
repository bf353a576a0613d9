"""The jobs that a sweep can make. It holds all that it needs, so later edits to files cannot reach it."""

import json
import math
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

from doppler_engine.config.compose import SearchPath, groups
from doppler_engine.config.load import SWEEP_SECTIONS, Composed, finish
from doppler_engine.config.migrate import migrate
from doppler_engine.config.overrides import Overrides, SweptKey, apply_values, keys_set, parse_overrides
from doppler_engine.config.root import Config, TaskRegistry
from doppler_engine.config.sections import SweepConfig
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import ConfigError, Fault, refuse
from doppler_engine.limits import MAX_JOBS

Point = dict[str, Any]


@dataclass(frozen=True)
class Dimension:
    """Keys that vary together, and their values at each step. An interval has one key and no steps."""

    keys: list[str]
    steps: list[list[Any]]
    interval: str | None
    is_ordered: bool


@dataclass(frozen=True)
class SweepSpace:
    dimensions: list[Dimension]
    drafts: dict[str, Composed]  # by `draft_key`, with the fixed overrides applied
    origins: dict[str, str]  # the folder of each swept key whose values a file gave
    cwd: str

    @property
    def keys(self) -> list[str]:
        return [key for dimension in self.dimensions for key in dimension.keys]

    def grid(self) -> Iterator[Point]:
        """As in Hydra, the last dimension varies fastest."""
        for steps in product(*(dimension.steps for dimension in self.dimensions)):
            yield dict(zip(self.keys, (value for step in steps for value in step), strict=True))

    def config(self, tasks: TaskRegistry, point: Point) -> Config[Any]:
        composed = deepcopy(self.drafts[choices_key(point)])
        migrate(composed.tree)
        values = [(key, value) for key, value in point.items() if key not in swept_choices(point)]
        faults = apply_values(composed.tree, composed.origins, deepcopy(values))
        for key, value in values:
            if key in self.origins:
                composed.origins.update(dict.fromkeys(keys_set(key, [value]), self.origins[key]))
        return finish(tasks, composed, (), faults, Path(self.cwd))

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        dimensions = [Dimension(**dimension) for dimension in stored["dimensions"]]
        return cls(
            dimensions,
            {key: Composed(**each) for key, each in stored["drafts"].items()},
            stored["origins"],
            stored["cwd"],
        )


def swept_choices(point: Point) -> dict[str, str]:
    return {key: str(value) for key, value in point.items() if key in groups() and not isinstance(value, dict | list)}


def choices_key(point: Point) -> str:
    return json.dumps(swept_choices(point), sort_keys=True)


_NUMBER = r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?"


def dimensions_of(
    settings: SweepConfig, parsed: Overrides, search: SearchPath, origins: dict[str, str]
) -> tuple[list[Dimension], dict[str, str]]:
    """With the folder of each key whose values a file gave. The command line wins, whether it sweeps or fixes a key."""
    fixed = {*parsed.chosen, *(leaf for key, value in parsed.values for leaf in keys_set(key, [value]))}
    given = fixed | {leaf for axis in parsed.axes for leaf in keys_set(axis.key, axis.values or [None])}
    if given & (pairs := set(settings.sweep.paired)) and not pairs <= given:
        raise refuse(", ".join(settings.sweep.paired), "are paired, so override all of them or none")
    grid = [_axis(key, values, search) for key, values in settings.sweep.grid.items() if key not in given]
    paired = [_axis(key, values, search) for key, values in settings.sweep.paired.items() if key not in given]
    dimensions = [
        _dimension(axes) for axes in (*([paired] if paired else []), *([axis] for axis in grid + parsed.axes))
    ]

    if faults := _clashes(grid + paired + parsed.axes, fixed) + _unsweepable(settings, dimensions):
        raise ConfigError(faults)
    stated = {
        f"sweep.{kind}.{axis.key}": axis.key for kind, axes in (("grid", grid), ("paired", paired)) for axis in axes
    }
    return dimensions, {
        key: origins.get(place, str(search.file.parent)) for place, key in stated.items() if place not in given
    }


def _clashes(axes: list[SweptKey], fixed: set[str]) -> list[Fault]:
    varied = [leaf for axis in axes for leaf in keys_set(axis.key, axis.values or [None])]
    faults = [Fault(key, "is given twice") for key in dict.fromkeys(varied) if varied.count(key) > 1 or key in fixed]
    faults += [
        Fault(key, f"would be lost, since each job gets a whole list for {axis.key}")
        for axis in axes
        for key in sorted(fixed)
        if key.startswith(f"{axis.key}.") and any(isinstance(value, list) for value in axis.values or ())
    ]
    return faults


def _unsweepable(settings: SweepConfig, dimensions: list[Dimension]) -> list[Fault]:
    keys = [key for dimension in dimensions for key in dimension.keys]
    faults = [
        Fault(key, "is one for the whole sweep") for key in keys if key.partition(".")[0] in (*SWEEP_SECTIONS, "output")
    ]
    if settings.sweeper.name == "grid":
        faults += [Fault(each.keys[0], "an interval needs sweeper=optuna") for each in dimensions if each.interval]
        jobs = math.prod(len(dimension.steps) for dimension in dimensions)
    else:
        faults += [] if dimensions else [Fault("sweep.grid", "a search needs at least one key to vary")]
        # Each listed value, with each combination of groups, is validated as a job before the search begins.
        combinations = math.prod(len(each.steps) for each in dimensions if set(each.keys) & set(groups()))
        jobs = max(settings.sweeper.trials, combinations, *(len(dimension.steps) for dimension in dimensions))
    if jobs > MAX_JOBS:
        faults.append(Fault(", ".join(keys), f"make more than {MAX_JOBS:,} jobs"))
    elif jobs * settings.sweep.shards > MAX_JOBS:
        faults.append(Fault("sweep.shards", f"would cut {jobs:,} jobs into more than {MAX_JOBS:,} parts"))
    return faults


def _axis(key: str, values: Any, search: SearchPath) -> SweptKey:
    if isinstance(values, list | tuple):
        return SweptKey(key, to_tree(values), "")
    parsed = parse_overrides([f"{key}={values}"], search)
    if not parsed.axes:
        raise refuse(f"sweep.grid.{key}", f"must be a list, or an expression such as range(3), not {values!r}")
    return parsed.axes[0]


def _dimension(axes: list[SweptKey]) -> Dimension:
    keys, lists = [axis.key for axis in axes], [axis.values for axis in axes if axis.values is not None]
    if len(axes) == 1 and not lists:
        return Dimension(keys, [], axes[0].expression, is_ordered=True)
    if len(lists) < len(axes) or len(set(map(len, lists))) > 1 or not lists[0]:
        raise refuse(", ".join(keys), "needs at least one value, and paired keys need equally many")
    steps = [list(step) for step in zip(*lists, strict=True)]
    return Dimension(keys, steps, None, is_ordered=axes[0].expression.startswith("range("))


def group_points(dimensions: list[Dimension], search: SearchPath) -> Iterator[Point]:
    """Each combination of the swept groups' choices."""
    varying = [dimension for dimension in dimensions if set(dimension.keys) & set(groups())]
    for steps in product(*(dimension.steps for dimension in varying)):
        point = {
            key: value
            for each, step in zip(varying, steps, strict=True)
            for key, value in zip(each.keys, step, strict=True)
        }
        checked = Overrides()
        for key, choice in swept_choices(point).items():
            checked.add(key, choice, search)
        if checked.faults:
            raise ConfigError(checked.faults)
        yield point


def trial_points(space: SweepSpace) -> Iterator[Point]:
    """Each listed value and each interval's ends, one dimension at a time."""
    steps = [dimension.steps or _samples(dimension.keys[0], dimension.interval or "") for dimension in space.dimensions]
    first = dict(zip(space.keys, (value for each in steps for value in each[0]), strict=True))
    for dimension, each in zip(space.dimensions, steps, strict=True):
        yield from (first | dict(zip(dimension.keys, step, strict=True)) for step in each)


class Interval(NamedTuple):
    low: float
    high: float
    is_integral: bool
    is_log: bool


def parse_interval(key: str, expression: str) -> Interval:
    ends = [float(end) for end in re.findall(rf"[(,=]\s*({_NUMBER})\s*(?=[,)])", expression)]
    is_integral, is_log = (bool(re.search(rf"\b{word}\b", expression)) for word in ("int", "log"))
    if len(ends) != 2 or ends[0] >= ends[1] or (is_log and (int(ends[0]) if is_integral else ends[0]) <= 0):
        raise refuse(key, f"{expression} must go from a lower number to a higher one, both above 0 on a log scale")
    return Interval(ends[0], ends[1], is_integral, is_log)


def _samples(key: str, expression: str) -> list[list[Any]]:
    """An interval's ends and, unless it is of integers, a fraction between them."""
    low, high, is_integral, _ = parse_interval(key, expression)
    return [[int(low)], [int(high)]] if is_integral else [[low], [high], [low + (high - low) / math.pi]]
