"""Relative paths: against the file that states them, or against the working directory on the command line."""

import os
from functools import reduce
from pathlib import Path
from typing import Any

from doppler_engine.config.tree import Tree

PATH_KEYS = (
    ("task", "prompts"),
    ("task", "schema"),
    ("task", "reference"),
    ("model", "source"),
    ("model", "tokenizer"),
    ("model", "chat_template"),
    ("speculative.draft", "source"),
    ("output", "dir"),
)
_PATH_FIELDS = {field for _, field in PATH_KEYS}
_ORIGIN = "\0origin"


def mark_origins(node: Any, folder: Path) -> None:
    """Put `folder` beside each path field. Composition then keeps the folder of whichever file wins the field."""
    if isinstance(node, dict):
        for key, child in list(node.items()):
            mark_origins(child, folder)
            if key in _PATH_FIELDS:
                node[key + _ORIGIN] = str(folder)


def take_origins(node: Any, prefix: str = "") -> dict[str, str]:
    """Remove the marks, and return them by dotted key."""
    origins = {}
    for key in list(node) if isinstance(node, dict) else ():
        if key.endswith(_ORIGIN):
            origins[prefix + key.removesuffix(_ORIGIN)] = node.pop(key)
        else:
            origins |= take_origins(node[key], f"{prefix}{key}.")
    return origins


def make_absolute(tree: Tree, origins: dict[str, str], cwd: Path) -> None:
    for section, field in PATH_KEYS:
        node = reduce(lambda parent, key: parent.get(key, {}), section.split("."), tree)
        value = node.get(field)
        if not isinstance(value, str) or (field, value) == ("dir", "auto"):
            continue
        path = Path(origins.get(f"{section}.{field}", cwd)) / os.path.expanduser(value)  # noqa: PTH111
        may_be_hub_id = field == "source" and not value.startswith((".", "~", "/")) and not os.path.exists(path)  # noqa: PTH110
        if not may_be_hub_id:
            # Links stay as they are: the name of a file in the hub's cache is a link's name.
            node[field] = str(path.parent.resolve() / path.name if path.name != ".." else path.resolve())
