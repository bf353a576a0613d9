"""`key=value` arguments, in Hydra's grammar."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from doppler_engine.config.compose import choices, groups, unknown_choice
from doppler_engine.config.interpolate import check_interpolations, escape
from doppler_engine.config.tree import Tree, to_tree
from doppler_engine.errors import Fault

_DELETE = object()


@dataclass
class Overrides:
    chosen: dict[str, str] = field(default_factory=dict)
    values: list[tuple[str, Any]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def parse_overrides(arguments: Sequence[str], file: Path) -> Overrides:
    parsed = Overrides()
    parser = OverridesParser.create()
    for argument in arguments:
        try:
            override = parser.parse_overrides([argument])[0]
        except HydraException:
            parsed.faults.append(_unreadable(argument, "cannot be read as it stands"))
            continue
        key = override.get_key_element().lstrip("+~")
        if override.is_sweep_override():
            parsed.faults.append(_unreadable(argument, "lists several values, but a run takes one"))
        elif override.is_delete():
            parsed.values.append((key, _DELETE))
        elif key in groups() and not isinstance(override.value(), dict):
            choice, known = str(override.value()), choices(key, file)
            if choice in known:
                parsed.chosen[key] = choice
            else:
                parsed.faults.append(unknown_choice(key, choice, known))
        else:
            value = to_tree(override.value())
            faults = check_interpolations(value, (key,))
            parsed.faults += faults
            if not faults:
                parsed.values.append((key, value))
    return parsed


def apply_values(tree: Tree, origins: dict[str, Path], values: list[tuple[str, Any]]) -> list[Fault]:
    """Set or delete values. An unknown key is set too: validation then reports it along with the other faults."""
    faults = []
    for key, value in values:
        try:
            _apply(tree, origins, key, value)
        except (LookupError, TypeError, ValueError):
            faults.append(Fault(key, "there is no such key"))
    return faults


def _apply(tree: Tree, origins: dict[str, Path], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = tree
    for name in parents:
        node = node.setdefault(name, {}) if isinstance(node, dict) else node[int(name)]
    index = last if isinstance(node, dict) else int(last)
    if value is _DELETE:
        del node[index]
    elif value and isinstance(value, dict) and isinstance(node, dict) and isinstance(node.get(last), dict):
        # As in Hydra, a mapping is merged into the one that is there.
        for name, child in value.items():
            _apply(tree, origins, f"{key}.{name}", child)
    else:
        node[index] = value
        origins.pop(key, None)


def _unreadable(argument: str, problem: str) -> Fault:
    key, equals, text = argument.partition("=")
    if not equals:
        return Fault(argument, "is not key=value; a config file comes first, and a prompt goes after --prompt")
    if key == "task.prompts" and text.startswith("["):
        return Fault(key, f"{text!r} {problem}; --prompt TEXT takes any text as it is")
    if text.startswith(("[", "{")):
        return Fault(key, f"{text!r} {problem}; put quotes around each text inside it")
    quoted = QuotedString(escape(text), Quote.double).with_quotes()
    return Fault(key, f"{text!r} {problem}; if it is one text, write {shlex.quote(f'{key}={quoted}')}")
