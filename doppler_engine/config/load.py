"""From a file and overrides to a validated, frozen config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.compose import BASE, compose, groups
from doppler_engine.config.cross_checks import KERNELS_OF_BACKEND, cross_faults
from doppler_engine.config.interpolate import check_interpolations, escape, interpolate
from doppler_engine.config.migrate import migrate
from doppler_engine.config.overrides import apply_values, parse_overrides
from doppler_engine.config.paths import make_absolute, mark_origins, take_origins
from doppler_engine.config.schema import find_faults
from doppler_engine.config.tree import Tree, dotted, leaves, to_tree, to_view
from doppler_engine.config.views import Config
from doppler_engine.config.yaml_io import UNSET, read_yaml
from doppler_engine.errors import ConfigError, Fault, InputError

_INHERITS_NOTHING = (
    "A file without `defaults:` inherits nothing. Add `defaults: [base]` to start from the stock config."
)


def load_config(file: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Compose `file` (the stock config if None) with `key=value` overrides. A ConfigError lists every fault."""
    if isinstance(overrides, str):
        raise InputError(f"overrides must be a list of texts, such as [{overrides!r}]")
    return load_with_prompts(file, overrides, ())


def load_with_prompts(file: str | os.PathLike[str] | None, overrides: Sequence[str], prompts: Sequence[str]) -> Config:
    """As `load_config`; any `prompts` replace `task.prompts` and are taken literally."""
    path = BASE if file is None else Path(file).expanduser().resolve()
    parsed = parse_overrides(overrides, path)
    if prompts:
        if any(key == "task.prompts" for key, _ in parsed.values):
            parsed.faults.append(Fault("task.prompts", "is given twice, by --prompt and by task.prompts="))
        parsed.values.append(("task.prompts", [escape(prompt) for prompt in prompts]))

    stated = read_yaml(path)
    inherits = "defaults" in stated
    tree = compose(path, parsed.chosen) if inherits else _standalone(stated, path, parsed.chosen)
    origins = take_origins(tree)
    migrate(tree)
    faults = parsed.faults + apply_values(tree, origins, parsed.values)
    faults += check_interpolations(tree) or interpolate(tree)
    faults += [Fault(dotted(key), "is ??? and needs a value") for key, value in leaves(tree) if value == UNSET]
    faults = _with_validation(tree, faults)
    if faults:
        lacks_fields = not inherits and any(fault.problem == "is missing" for fault in faults)
        raise ConfigError(faults, _INHERITS_NOTHING if lacks_fields else "")
    make_absolute(tree, origins)
    config: Config = to_view(Config, tree)
    return config


def revalidate(config: Config) -> None:
    """Refuse a config that was edited in Python, with `dataclasses.replace`, into something invalid."""
    if not isinstance(config, Config):
        raise InputError(f"expected the result of load_config(), not {type(config).__name__}")
    if faults := _with_validation(to_tree(config), []):
        raise ConfigError(faults)


def bundled_choice(group: str, choice: str, view: Any) -> Any:
    """A bundled choice of a group as an instance of `view`: what an `auto` resolves to."""
    return to_view(view, read_yaml(CONF / group / f"{choice}.yaml"))


def _standalone(tree: Tree, path: Path, chosen: dict[str, str]) -> Tree:
    """A file without `defaults:`. A group chosen on the command line replaces its whole section."""
    mark_origins(tree, path.parent)
    if chosen:
        stock = compose(path, chosen, primary="base")
        # A choice may switch other groups along with it, and a task decides which sections there are.
        plain = compose(path, {}, primary="base")
        replaced = {group for group in groups() if group in chosen or stock.get(group) != plain.get(group)}
        if "task" in chosen:
            replaced |= {group for group in groups() if (group in tree) != (group in stock)}
        if "backend" in chosen and _name_of(tree, "kernels") != KERNELS_OF_BACKEND.get(stock["backend"]["name"]):
            replaced.add("kernels")
        tree = {key: node for key, node in tree.items() if key not in replaced}
        tree |= {group: stock[group] for group in replaced if group in stock}
    return tree


def _name_of(tree: Tree, group: str) -> Any:
    return tree[group].get("name") if isinstance(tree.get(group), dict) else None


def _with_validation(tree: Tree, faults: list[Fault]) -> list[Fault]:
    faults = faults + [
        Fault(
            group, f"must be a mapping; to choose {tree[group]}, put `- {group}: {tree[group]}` in the `defaults:` list"
        )
        for group in groups()
        if isinstance(tree.get(group), str)
    ]
    reported = {fault.key for fault in faults}
    faults = faults + [fault for fault in find_faults(tree, "config.json") if fault.key not in reported]
    return faults + cross_faults(tree, faults)
