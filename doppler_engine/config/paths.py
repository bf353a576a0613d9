"""Relative paths: against the file that states them, or against the working directory on the command line."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from doppler_engine.config.root import TaskSpec
from doppler_engine.config.tree import Tree, children, holders
from doppler_engine.textfile import matching_paths

MODEL_PATHS = ("model.source", "model.tokenizer", "model.chat_template", "adapters.*.source")
INTERVENTION_PATHS = ("interventions.*.source", "interventions.*.source.run")
_PATHS = (
    *MODEL_PATHS,
    "speculative.draft.source",
    *INTERVENTION_PATHS,
    "output.dir",
    "hot_swap.manifest",
    "hot_swap.trusted_signers.*.public_key",
    "server.api_key_file",
)
_SURELY_A_PATH = re.compile(r"^[.~/]|\*|\.(jsonl?|[ct]sv|txt|parquet|gz|safetensors)$", re.IGNORECASE)
ORIGIN = "\0origin"


def mark_origins(node: Any, folder: Path, is_swept: bool = False) -> None:
    """Put `folder` beside each text and swept key. Composition then keeps that of whichever file wins it."""
    for key, child in children(node):
        if key != "defaults":
            mark_origins(child, folder, is_swept=key in ("grid", "paired") and isinstance(child, dict))
        may_hold_paths = isinstance(child, str) or (key == "source" and isinstance(child, list))
        if is_swept or (isinstance(node, dict) and may_hold_paths):
            node[key + ORIGIN] = str(folder)


def make_absolute(tree: Tree, spec: TaskSpec, origins: dict[str, str], cwd: Path) -> None:
    for prefix, node, field in _paths(tree, spec):
        node[field] = absolute(str(field), node[field], _origin_of(f"{prefix}{field}", origins) or cwd)


def make_edits_absolute(tree: Tree, spec: TaskSpec, cwd: Path) -> None:
    """For a config that was loaded before, whose hub ids stay that even if `cwd` has a folder of the same name."""
    for _, node, field in _paths(tree, spec):
        if not Path(node[field]).is_absolute() and not _may_name_hub_id(field, node[field]):
            node[field] = absolute(str(field), node[field], cwd)


def input_paths(tree: Tree, spec: TaskSpec) -> dict[str, str]:
    """The local files and folders that a loaded config reads, each with the last part of its key."""
    return {node[field]: str(field) for _, node, field in _paths(tree, spec) if _is_input(node[field], field)}


def relocate(tree: Tree, spec: TaskSpec, locate: Callable[[str], str]) -> None:
    for _, node, field in _paths(tree, spec):
        if _is_input(node[field], field):
            node[field] = locate(node[field])


def _is_input(path: str, field: object) -> bool:
    return Path(path).is_absolute() and field != "dir"


def carried(path: str, old: Path, new: Path) -> str:
    """Where it would be, had it moved along with the folder `old`, which is now `new`."""
    return os.path.normpath(new / os.path.relpath(path, old))


def follow_move(path: str, old: Path, new: Path) -> str:
    """A path that is gone may have been carried along."""
    with suppress(ValueError):  # on Windows, it was on another drive
        if not matching_paths(path) and matching_paths(moved := carried(path, old, new)):
            return moved
    return path


def _paths(tree: Tree, spec: TaskSpec) -> Iterator[tuple[str, Any, str | int]]:
    """What holds each path, with its own dotted key and the path's key or index in it."""
    for key in (*_PATHS, *(f"task.{key}" for key in spec.paths)):
        for prefix, node, field in holders(tree, key.removesuffix(".*")):
            if not key.endswith(".*") and isinstance(node.get(field), str):
                yield prefix, node, field
            elif key.endswith(".*") and isinstance(paths := node.get(field), list):
                yield from ((f"{prefix}{field}.", paths, index) for index in range(len(paths)))


def _origin_of(key: str, origins: dict[str, str]) -> Path | None:
    """The folder of the file that states a key or one above it: a sweep's file may give a whole list at once."""
    while key and key not in origins:
        key = key.rpartition(".")[0]
    return Path(origins[key]) if key else None


def _may_name_hub_id(field: str | int, value: str) -> bool:
    return field == "source" and not _SURELY_A_PATH.search(value)


def absolute(field: str, value: str, folder: Path) -> str:
    path = folder / os.path.expanduser(value)  # noqa: PTH111
    may_be_hub_id = _may_name_hub_id(field, value) and not os.path.exists(path)  # noqa: PTH110
    if may_be_hub_id or (field, value) == ("dir", "auto") or (field == "manifest" and is_url(value)):
        return value
    # Links stay as they are: the name of a file in the hub's cache is a link's name.
    return str(path.parent.resolve() / path.name if path.name != ".." else path.resolve())


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))
