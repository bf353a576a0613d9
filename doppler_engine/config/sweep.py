"""From a file and overrides to a sweep whose every job has been composed and validated."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config import load, sweep_space
from doppler_engine.config.overrides import apply_values, parse_overrides
from doppler_engine.config.root import Config, TaskRegistry
from doppler_engine.config.sections import SweepConfig
from doppler_engine.config.tree import Tree, from_tree, to_tree
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import ConfigError, Fault, InputError, did_you_mean, refuse

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepPlan:
    """For a search, `jobs` are only those by which its space was validated."""

    settings: SweepConfig
    space: sweep_space.SweepSpace
    jobs: list[tuple[sweep_space.Point, Config[Any]]]


def describes_sweep(tasks: TaskRegistry, source: load.Source, overrides: Iterable[str]) -> bool:
    """Whether it is one that `doppler run` would refuse as a sweep."""
    search, overrides = load.locate(tasks, source, overrides)
    parsed = parse_overrides(overrides, search)
    apply_values(tree := load.compose(search, parsed.chosen).tree, {}, parsed.values)
    return bool(parsed.axes) or any(map(tree.get, load.SWEEP_SECTIONS))


def load_sweep(tasks: TaskRegistry, source: load.Source, overrides: Iterable[str], prompts: Sequence[str]) -> SweepPlan:
    search, overrides = load.locate(tasks, source, overrides)
    parsed = parse_overrides(overrides, search, prompts)
    own_values = [(key, value) for key, value in parsed.values if _section_of(key) in load.SWEEP_SECTIONS]
    job_values = [(key, value) for key, value in parsed.values if _section_of(key) not in load.SWEEP_SECTIONS]
    stated = _take_sweep_sections(unswept := load.compose(search, parsed.chosen))
    settings = _settings(stated, own_values, parsed.faults)
    dimensions, origins = sweep_space.dimensions_of(settings, parsed, search, unswept.origins)

    drafts = {}
    for point in sweep_space.group_points(dimensions, search):
        drafts[sweep_space.choices_key(point)] = composed = load.compose(
            search, parsed.chosen | sweep_space.swept_choices(point)
        )
        if _take_sweep_sections(composed) != stated:
            raise refuse(", ".join(point), "a swept choice changes the launcher or the sweep, too late to take effect")
        if faults := apply_values(composed.tree, composed.origins, job_values):
            raise ConfigError(faults)
    space = sweep_space.SweepSpace(dimensions, drafts, origins, str(Path.cwd()))
    jobs = _validated_jobs(
        tasks, space, space.grid() if settings.sweeper.name == "grid" else sweep_space.trial_points(space)
    )
    if settings.sweep.shards > 1 and any(getattr(config.task, "shard", True) for _, config in jobs):
        raise refuse("sweep.shards", "needs a task that reads records, with task.shard=null")
    if any(f"${{{key}}}" in str(each.tree.get("output")) for key in space.keys for each in drafts.values()):
        raise refuse("output.dir", "is the folder of the whole sweep, so it cannot depend on a swept key")
    metrics = {name for _, config in jobs for name, kind in config.spec.metrics.items() if kind.get("type") != "array"}
    if settings.sweeper.name == "optuna" and (metric := settings.sweeper.metric) not in metrics - {"format_version"}:
        raise refuse("sweeper.metric", f"metrics.json has no number {metric}{did_you_mean(metric, metrics)}")
    _warn_of_equal_jobs(space, [config for _, config in jobs])
    return SweepPlan(settings, space, jobs)


def with_launcher_values(tasks: TaskRegistry, settings: SweepConfig, overrides: Iterable[str]) -> SweepConfig:
    """For a resume, which may ask for more time or memory. No result depends on those."""
    if not (overrides := list(overrides)):
        return settings
    if not all(each.startswith("launcher.") and not each.startswith("launcher.name") for each in overrides):
        raise InputError(
            "--resume takes only the folder and `launcher.KEY=value`: a sweep's jobs are frozen when it starts"
        )
    parsed = parse_overrides(overrides, load.locate(tasks, None, ())[0])
    return _settings(to_tree(settings), parsed.values, parsed.faults + [axis.refusal() for axis in parsed.axes])


def _warn_of_equal_jobs(space: sweep_space.SweepSpace, configs: list[Config[Any]]) -> None:
    idle = [key for key in space.keys if key in ("seed", "sampling.top_k", "sampling.top_p", "sampling.min_p")]
    if idle and all(config.spec.serves and config.sampling and not config.sampling.temperature for config in configs):
        log.warning("at sampling.temperature=0, sweeping %s changes no sample", " and ".join(idle))


def _section_of(key: str) -> str:
    return key.partition(".")[0]


def _take_sweep_sections(composed: load.Composed) -> Tree:
    return {section: composed.tree.pop(section) for section in load.SWEEP_SECTIONS if section in composed.tree}


def _settings(stated: Tree, values: list[tuple[str, Any]], faults: list[Fault]) -> SweepConfig:
    stock = read_yaml(CONF / "sweep.yaml")
    tree = {"sweep": stock["sweep"]}
    for group in ("launcher", "sweeper"):
        tree[group] = deepcopy(stated.get(group)) or read_yaml(CONF / group / f"{stock[group]}.yaml")
    faults = faults + apply_values(tree, {}, [("sweep", stated["sweep"]), *values] if "sweep" in stated else values)
    if faults := load.with_schema_faults(tree, "sweep_settings.json", faults + load.unset_faults(tree)):
        raise ConfigError(faults)
    settings: SweepConfig = from_tree(SweepConfig, tree)
    return settings


def _validated_jobs(
    tasks: TaskRegistry, space: sweep_space.SweepSpace, points: Iterator[sweep_space.Point]
) -> list[tuple[sweep_space.Point, Config[Any]]]:
    jobs, refusals = [], []
    for point in points:
        try:
            jobs.append((point, space.config(tasks, point)))
        except ConfigError as error:
            refusals.append(error)
    if refusals:
        raise ConfigError(dict.fromkeys(fault for error in refusals for fault in error.faults), refusals[0].advice)
    return [(point, replace(config, output=jobs[0][1].output)) for point, config in jobs]
