"""From a file and overrides to a sweep whose every job has been composed and validated."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.compose import groups
from doppler_engine.config.load import SWEEP_SECTIONS, Draft, File, draft, locate, unset_faults, with_schema_faults
from doppler_engine.config.overrides import Axis, Overrides, apply_values, parse_overrides
from doppler_engine.config.root import Config, InferenceConfig
from doppler_engine.config.schema import load_schema
from doppler_engine.config.sweep_space import Dimension, Point, Space, draft_key, swept_choices
from doppler_engine.config.sweep_views import SweepSettings
from doppler_engine.config.tree import Tree, to_view
from doppler_engine.config.views import CompletionTask
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import ConfigError, Fault, did_you_mean, refuse
from doppler_engine.limits import MAX_JOBS

log = logging.getLogger(__name__)
_NUMBER = r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?"


@dataclass(frozen=True)
class SweepPlan:
    """For a search, `jobs` are only the probes by which its space was validated."""

    settings: SweepSettings
    space: Space
    jobs: list[tuple[Point, Config]]


def describes_sweep(file: File, overrides: Sequence[str]) -> bool:
    path, overrides = locate(file, overrides)
    parsed = parse_overrides(overrides, path)
    return bool(parsed.axes) or any(
        _section_of(key) in SWEEP_SECTIONS for key in (*draft(path, parsed.chosen).tree, *dict(parsed.values))
    )


def load_sweep(file: File, overrides: Sequence[str], prompts: Sequence[str]) -> SweepPlan:
    path, overrides = locate(file, overrides)
    parsed = parse_overrides(overrides, path, prompts)
    own_values = [(key, value) for key, value in parsed.values if _section_of(key) in SWEEP_SECTIONS]
    job_values = [(key, value) for key, value in parsed.values if _section_of(key) not in SWEEP_SECTIONS]
    stated = _take_sweep_sections(draft(path, parsed.chosen))
    settings = _settings(stated, own_values, parsed.faults)
    dimensions, origins = _dimensions(settings, parsed, path)

    drafts = {}
    for point in _group_points(dimensions, path):
        drafts[draft_key(point)] = composed = draft(path, parsed.chosen | swept_choices(point))
        if _take_sweep_sections(composed) != stated:
            raise refuse(", ".join(point), "a swept choice changes the launcher or the sweep, too late to take effect")
        if faults := apply_values(composed.tree, composed.origins, job_values):
            raise ConfigError(faults)
    space = Space(dimensions, drafts, origins, str(Path.cwd()))
    jobs = _validated_jobs(space, space.grid() if settings.sweeper.name == "grid" else _probes(space))
    if settings.sweep.shards > 1 and any(getattr(config.task, "shard", True) for _, config in jobs):
        raise refuse("sweep.shards", "needs a task that reads records, with task.shard=null")
    if any(f"${{{key}}}" in str(each.tree.get("output")) for key in space.keys for each in drafts.values()):
        raise refuse("output.dir", "is the folder of the whole sweep, so it cannot depend on a swept key")
    _warn_of_equal_jobs(space, [config for _, config in jobs])
    return SweepPlan(settings, space, jobs)


def _warn_of_equal_jobs(space: Space, configs: list[Config]) -> None:
    idle = [key for key in space.keys if key in ("seed", "sampling.top_k", "sampling.top_p", "sampling.min_p")]
    if idle and all(
        isinstance(config, InferenceConfig)
        and isinstance(config.task, CompletionTask)
        and config.sampling
        and not config.sampling.temperature
        for config in configs
    ):
        log.warning("at sampling.temperature=0, sweeping %s changes no sample", " and ".join(idle))


def _section_of(key: str) -> str:
    return key.partition(".")[0]


def _take_sweep_sections(composed: Draft) -> Tree:
    return {section: composed.tree.pop(section) for section in SWEEP_SECTIONS if section in composed.tree}


def _settings(stated: Tree, values: list[tuple[str, Any]], faults: list[Fault]) -> SweepSettings:
    stock = read_yaml(CONF / "sweep.yaml")
    tree = {"sweep": stock["sweep"]}
    for group in ("launcher", "sweeper"):
        tree[group] = deepcopy(stated.get(group)) or read_yaml(CONF / group / f"{stock[group]}.yaml")
    faults = faults + apply_values(tree, {}, [("sweep", stated["sweep"]), *values] if "sweep" in stated else values)
    if faults := with_schema_faults(tree, "sweep_settings.json", faults + unset_faults(tree)):
        raise ConfigError(faults)
    settings: SweepSettings = to_view(SweepSettings, tree)
    metrics = load_schema("metrics.json")["properties"]
    if settings.sweeper.name == "optuna" and (metric := settings.sweeper.metric) not in metrics.keys() - {
        "repeats",
        "experts",
    }:
        raise refuse("sweeper.metric", f"metrics.json has no number {metric}{did_you_mean(metric, metrics)}")
    return settings


def _dimensions(settings: SweepSettings, parsed: Overrides, path: Path) -> tuple[list[Dimension], dict[str, str]]:
    """The command line wins over the file, whether it sweeps a key or fixes it."""
    fixed = {*parsed.chosen, *(leaf for key, value in parsed.values for leaf in _keys_set(key, [value]))}
    given = fixed | {leaf for axis in parsed.axes for leaf in _keys_set(axis.key, axis.values or [None])}
    if given & (pairs := set(settings.sweep.paired)) and not pairs <= given:
        raise refuse(", ".join(settings.sweep.paired), "are paired, so override all of them or none")
    grid = [_axis(key, values, path) for key, values in settings.sweep.grid.items() if key not in given]
    paired = [_axis(key, values, path) for key, values in settings.sweep.paired.items() if key not in given]
    dimensions = [
        _dimension(axes) for axes in (*([paired] if paired else []), *([axis] for axis in grid + parsed.axes))
    ]

    keys = [key for dimension in dimensions for key in dimension.keys]
    varied = [leaf for axis in grid + paired + parsed.axes for leaf in _keys_set(axis.key, axis.values or [None])]
    faults = [Fault(key, "is given twice") for key in dict.fromkeys(varied) if varied.count(key) > 1 or key in fixed]
    faults += [
        Fault(key, "is one for the whole sweep") for key in keys if _section_of(key) in (*SWEEP_SECTIONS, "output")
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
    if faults:
        raise ConfigError(faults)
    from_file = [
        axis.key for axis in grid + paired if not {f"sweep.grid.{axis.key}", f"sweep.paired.{axis.key}"} & given
    ]
    return dimensions, dict.fromkeys(from_file, str(path.parent))


def _keys_set(key: str, values: list[Any]) -> set[str]:
    """A mapping is merged, so it sets the keys inside it."""
    keys = set()
    for value in values:
        if not (value and isinstance(value, dict)):
            keys.add(key)
            continue
        for name, child in value.items():
            keys |= _keys_set(f"{key}.{name}", [child])
    return keys


def _axis(key: str, values: Any, path: Path) -> Axis:
    if isinstance(values, list):
        return Axis(key, values, "")
    parsed = parse_overrides([f"{key}={values}"], path)
    if not parsed.axes:
        raise refuse(f"sweep.grid.{key}", f"must be a list, or an expression such as range(3), not {values!r}")
    return parsed.axes[0]


def _dimension(axes: list[Axis]) -> Dimension:
    keys, lists = [axis.key for axis in axes], [axis.values for axis in axes if axis.values is not None]
    if len(axes) == 1 and not lists:
        return Dimension(keys, [], axes[0].expression, is_ordered=True)
    if len(lists) < len(axes) or len(set(map(len, lists))) > 1 or not lists[0]:
        raise refuse(", ".join(keys), "needs at least one value, and paired keys need equally many")
    steps = [list(step) for step in zip(*lists, strict=True)]
    return Dimension(keys, steps, None, is_ordered=axes[0].expression.startswith("range("))


def _group_points(dimensions: list[Dimension], path: Path) -> Iterator[Point]:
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
            checked.add(key, choice, path)
        if checked.faults:
            raise ConfigError(checked.faults)
        yield point


def _probes(space: Space) -> Iterator[Point]:
    """Each listed value and each interval's ends, one dimension at a time."""
    steps = [dimension.steps or _samples(dimension.keys[0], dimension.interval or "") for dimension in space.dimensions]
    first = dict(zip(space.keys, (value for each in steps for value in each[0]), strict=True))
    for dimension, each in zip(space.dimensions, steps, strict=True):
        yield from (first | dict(zip(dimension.keys, step, strict=True)) for step in each)


def _samples(key: str, interval: str) -> list[list[Any]]:
    """An interval's ends and, unless it is of integers, a fraction between them."""
    ends = [float(end) for end in re.findall(rf"[(,=]\s*({_NUMBER})\s*(?=[,)])", interval)]
    if len(ends) != 2 or ends[0] >= ends[1] or ("log" in interval and ends[0] <= 0):
        raise refuse(key, f"{interval} must go from a lower number to a higher one, both above 0 on a log scale")
    if "int(" in interval:
        return [[int(end)] for end in ends]
    return [[ends[0]], [ends[1]], [ends[0] + (ends[1] - ends[0]) / math.pi]]


def _validated_jobs(space: Space, points: Iterator[Point]) -> list[tuple[Point, Config]]:
    jobs, refusals = [], []
    for point in points:
        try:
            jobs.append((point, space.config(point)))
        except ConfigError as error:
            refusals.append(error)
    if refusals:
        raise ConfigError(dict.fromkeys(fault for error in refusals for fault in error.faults), refusals[0].advice)
    return [(point, replace(config, output=jobs[0][1].output)) for point, config in jobs]
