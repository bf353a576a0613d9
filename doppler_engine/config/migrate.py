"""Bringing configs of an earlier `schema_version` up to date, by the table in conf/migrations.yaml."""

import json
import logging
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

from doppler_engine.bundled import CONF
from doppler_engine.config.schema import load_schema
from doppler_engine.config.tree import Tree, children, from_tree, holders, take_marks
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import refuse

log = logging.getLogger(__name__)
VERSION: int = load_schema("config.json")["properties"]["schema_version"]["const"]
_MARK = "\0version"


@cache
def changes() -> Tree:
    return read_yaml(CONF / "migrations.yaml")


def migrate(tree: Tree, to: int = VERSION) -> None:
    """Upgrades a complete config in place, from the version that it states."""
    if (version := _stated_version(tree)) and version < to:
        _fill(tree, lambda prefix, added_in: version < added_in <= to)
        tree["schema_version"] = to
        drop_retired(tree, logging.INFO)  # nobody can take them out of a stored config


def mark_version(tree: Tree) -> None:
    """Before composing: note the version of a user's file in each mapping that it states.

    A file that states none may be of any. Only composing shows which of its mappings are whole, and lack a field.
    """
    if version := _stated_version(tree):
        tree["schema_version"] = VERSION
    if version != VERSION:
        _mark(tree, version or 1)


def migrate_marked(tree: Tree) -> None:
    """After composing: fill in what the marked mappings still lack, so that no bundled value is masked."""
    versions = take_marks(tree, _MARK)
    _fill(tree, lambda prefix, added_in: versions.get(prefix, VERSION) < added_in)


def migrate_override(tree: Tree, key: str) -> None:
    """The mappings in an override's value may have been written for any version."""
    _fill(tree, lambda prefix, added_in: prefix.startswith(f"{key}."))


def drop_retired(tree: Tree, level: int = logging.WARNING) -> None:
    stated: dict[str, dict[str, None]] = {}
    for change in changes()["retired"]:
        for _, node, name in holders(tree, change["key"]):
            if name in node and _applies(change, node):
                del node[name]
                stated.setdefault(change["reason"], {})[change["key"]] = None
    for reason, keys in stated.items():
        log.log(level, "%s no longer %s an effect: %s", ", ".join(keys), "has" if len(keys) == 1 else "have", reason)


def retired_attributes(config_class: str) -> dict[str, Any]:
    """They stay readable, for programs that were written when they acted."""
    own = (change for change in changes()["retired"] if change.get("class") == config_class)
    return {change["key"].rpartition(".")[2]: from_tree(object, change["value"]) for change in own}


def _applies(change: Tree, section: Tree) -> bool:
    return "choices" not in change or section.get("name") in change["choices"]


def _stated_version(tree: Tree) -> int | None:
    if type(version := tree.get("schema_version")) is not int or version < 1:
        return None  # validation reports it, if it must be there
    if version > VERSION:
        raise refuse("schema_version", f"{version} is newer than this release's {VERSION}; upgrade doppler-engine")
    return version


def _mark(node: Any, version: int) -> None:
    for key, child in children(node):
        if key != "defaults":
            _mark(child, version)
    if node and isinstance(node, dict):
        node[_MARK] = version


def _fill(tree: Tree, predates: Callable[[str, int], bool]) -> None:
    for change in changes()["added"]:
        for prefix, node, name in holders(tree, change["key"]):
            if _applies(change, node) and name not in node and predates(prefix, change["version"]):
                node[name] = deepcopy(change["value"])
                log.info(
                    "%s%s = %s (new in schema_version %d)", prefix, name, json.dumps(node[name]), change["version"]
                )
