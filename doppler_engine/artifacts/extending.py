"""Reading the YAML files of conf/families and conf/gguf, which inherit through `extends`."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import InputError, did_you_mean


@cache
def read_extended(path: Path) -> dict[str, Any]:
    """A file merged with its parent: lists are appended, `architecture` merges deeply, and other mappings by key."""
    own = read_yaml(path)
    if "extends" not in own:
        return own
    merged = dict(read_extended(path.with_stem(own.pop("extends"))))
    where = f"conf/{path.parent.name}/{path.name}: "
    for section, entries in own.items():
        _refuse_new(section, merged, where)
        if section == "architecture":
            merged[section] = _by_field(merged[section], entries, f"{where}architecture.")
        elif isinstance(entries, list):
            merged[section] = merged[section] + entries
        else:
            merged[section] = merged[section] | entries if isinstance(entries, dict) else entries
    return merged


def _by_field(inherited: Any, own: Any, where: str) -> Any:
    """A deep merge. A mapping with a `name` is a tagged union, so it is replaced whole."""
    if not (isinstance(inherited, dict) and isinstance(own, dict)) or "name" in inherited:
        return own
    for key in own:
        _refuse_new(key, inherited, where)
    return inherited | {key: _by_field(inherited[key], node, f"{where}{key}.") for key, node in own.items()}


def _refuse_new(key: str, known: Mapping[str, Any], where: str) -> None:
    """Refuses a key that the parent lacks. Nothing would read it, so it would be silently ignored."""
    if key not in known:
        raise InputError(f"{where}{key} is not in _common.yaml{did_you_mean(key, known)}")
