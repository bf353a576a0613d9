"""From a file and overrides to a validated, frozen config."""

import os
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.checks import BACKEND_OF_KERNELS, cross_faults
from doppler_engine.config.compose import BASE, STOCK, choices, compose, groups, unknown_choice
from doppler_engine.config.interpolate import check_interpolations, interpolate
from doppler_engine.config.migrate import migrate
from doppler_engine.config.overrides import apply_values, parse_overrides
from doppler_engine.config.paths import make_absolute, make_edits_absolute, mark_origins, take_origins
from doppler_engine.config.root import Config
from doppler_engine.config.schema import find_faults
from doppler_engine.config.tree import Tree, dotted, from_tree, leaves, to_tree
from doppler_engine.config.yaml_io import UNSET, SizeCounter, read_yaml
from doppler_engine.errors import ConfigError, Fault, InputError, refuse

File = str | os.PathLike[str] | None

SWEEP_SECTIONS = ("sweep", "launcher", "sweeper")
_INHERITS_NOTHING = (
    "A file without `defaults:` inherits nothing. Add `defaults: [base]` to start from the stock config."
)


@dataclass(frozen=True)
class Composed:
    """A composed tree, before overrides and interpolation. `origins` has the folder of each path that a file gave."""

    tree: Tree
    origins: dict[str, str]
    inherits: bool


def load_config(file: File = None, overrides: Iterable[str] = ()) -> Config:
    """Compose `file` (the stock config if None) with `key=value` overrides. A ConfigError lists every fault."""
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of texts, such as [{overrides!r}]")
    return load_with_prompts(file, list(overrides), ())


def load_with_prompts(file: File, overrides: Sequence[str], prompts: Sequence[str]) -> Config:
    """As `load_config`; any `prompts` replace `task.prompts` and are taken literally."""
    path, overrides = locate(file, overrides)
    parsed = parse_overrides(overrides, path, prompts)
    faults = parsed.faults + [axis.refusal() for axis in parsed.axes]
    return finish(draft(path, parsed.chosen), parsed.values, faults, Path.cwd())


def locate(file: File, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """The config's file and the other overrides. `experiment=NAME` names a bundled example in place of a file."""
    examples = [
        override.partition("=")[2] for override in overrides if override.startswith(("experiment=", "+experiment="))
    ]
    if not examples:
        return BASE if file is None else Path(file).expanduser().resolve(), list(overrides)
    if file is not None or len(examples) > 1:
        raise refuse("experiment", "is a whole config, so it cannot go with a file or another experiment")
    if examples[0] not in (known := choices("experiment", BASE)):
        raise ConfigError([unknown_choice("experiment", examples[0], known)])
    others = [override for override in overrides if not override.lstrip("+").startswith("experiment=")]
    return CONF / "experiment" / f"{examples[0]}.yaml", others


def draft(path: Path, chosen: dict[str, str]) -> Composed:
    stated = read_yaml(path)
    inherits = "defaults" in stated
    tree = compose(path, chosen) if inherits else _standalone(stated, path, chosen)
    origins = take_origins(tree)
    migrate(tree)
    return Composed(tree, origins, inherits)


def finish(composed: Composed, values: Sequence[tuple[str, Any]], faults: list[Fault], cwd: Path) -> Config:
    """Apply `values`, then interpolate and validate. `faults` are those found so far."""
    tree, origins = deepcopy(composed.tree), dict(composed.origins)
    faults = faults + apply_values(tree, origins, deepcopy(values))
    faults += [Fault(section, "is for `doppler sweep`") for section in SWEEP_SECTIONS if tree.pop(section, None)]
    faults = _with_validation(tree, faults + resolve(tree))
    if faults:
        lacks_fields = not composed.inherits and any(fault.problem == "is missing" for fault in faults)
        raise ConfigError(faults, _INHERITS_NOTHING if lacks_fields else "")
    make_absolute(tree, origins, cwd)
    config: Config = from_tree(Config, tree)
    return config


def resolve(tree: Tree) -> list[Fault]:
    return (check_interpolations(tree) or interpolate(tree)) + unset_faults(tree)


def unset_faults(tree: Tree) -> list[Fault]:
    return [Fault(dotted(key), "is ??? and needs a value") for key, value in leaves(tree) if value == UNSET]


def revalidate(config: Config) -> None:
    """Refuse a config that was edited in Python, with `dataclasses.replace`, into something invalid."""
    if not isinstance(config, Config):
        raise InputError(f"expected the result of load_config(), not {type(config).__name__}")
    stored_config(to_tree(config))


def as_loaded(config: Config) -> Config:
    """A config that was edited in Python, as loading would give it: 1 may become 1.0, and a path absolute."""
    revalidate(config)
    make_edits_absolute(tree := to_tree(config), Path.cwd())
    loaded: Config = from_tree(Config, tree)
    return loaded


def stored_config(tree: Tree) -> Config:
    """From a tree that was complete and resolved when it was stored, perhaps by an earlier release."""
    migrate(tree := deepcopy(tree))
    if faults := _with_validation(tree, []):
        raise ConfigError(faults)
    config: Config = from_tree(Config, tree)
    return config


def bundled_choice(group: str, choice: str, view: Any) -> Any:
    """A bundled choice of a group as an instance of `view`: what an `auto` resolves to."""
    return from_tree(view, read_yaml(CONF / group / f"{choice}.yaml"))


def _standalone(tree: Tree, path: Path, chosen: dict[str, str]) -> Tree:
    """A file without `defaults:`. A group chosen on the command line replaces its whole section."""
    mark_origins(tree, path.parent)
    if not chosen:
        return tree
    # A choice may switch other groups along with it, and a task decides which sections there are.
    keeps_task = "task" not in chosen and _name_of(tree, "task") in choices("task", BASE)
    own = {"task": tree["task"]["name"]} if keeps_task else {}
    stock, plain = compose(path, own | chosen, STOCK), compose(path, own, STOCK)
    replaced = {group for group in groups() if group in chosen or stock.get(group) != plain.get(group)}
    if "task" in chosen:
        replaced |= {group for group in groups() if group in stock and group not in tree}
    if "backend" in chosen and BACKEND_OF_KERNELS.get(str(_name_of(tree, "kernels"))) != stock["backend"]["name"]:
        replaced.add("kernels")
    kept = {key: node for key, node in tree.items() if key not in replaced}
    return kept | {group: stock[group] for group in replaced if group in stock}


def _name_of(tree: Tree, group: str) -> Any:
    return tree[group].get("name") if isinstance(tree.get(group), dict) else None


def with_schema_faults(tree: Tree, schema: str, faults: list[Fault]) -> list[Fault]:
    """`faults`, then the schema's for the other keys."""
    faults = faults + [
        Fault(group, f"must be a mapping; to choose {choice}, put `- {group}: {choice}` in the `defaults:` list")
        for group in groups()
        if isinstance(choice := tree.get(group), str)
    ]
    reported = {fault.key for fault in faults}
    return faults + [fault for fault in find_faults(tree, schema) if fault.key not in reported]


def _with_validation(tree: Tree, faults: list[Fault]) -> list[Fault]:
    SizeCounter("the config").count_tree(tree)  # or its run would save a config.yaml that cannot be read
    faults = with_schema_faults(tree, "config.json", faults)
    return faults + cross_faults(tree, faults)
