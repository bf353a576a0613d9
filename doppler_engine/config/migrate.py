"""Bringing a config of an earlier `schema_version` up to date."""

import logging
from collections.abc import Callable

from doppler_engine.config.tree import Tree
from doppler_engine.errors import refuse

log = logging.getLogger(__name__)

# MIGRATIONS[n - 1] edits a tree of version n into version n + 1, writing in the values that keep
# the old behaviour, and returns a sentence on what it wrote. Entries are only ever appended.
MIGRATIONS: list[Callable[[Tree], str]] = []


def migrate(tree: Tree) -> None:
    version, current = tree.get("schema_version"), len(MIGRATIONS) + 1
    if type(version) is not int or version < 1:
        return  # validation reports it
    if version > current:
        raise refuse("schema_version", f"{version} is newer than this release's {current}; upgrade doppler-engine")
    for old in range(version, current):
        log.warning("config migrated from schema_version %d to %d: %s", old, old + 1, MIGRATIONS[old - 1](tree))
    tree["schema_version"] = current
