"""YAML in which text stays text: `no`, `12:30`, `010` and dates are strings, and `1e-5` is a number."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from doppler_engine.config.tree import Tree, map_texts
from doppler_engine.errors import InputError
from doppler_engine.limits import MAX_CONFIG_BYTES, MAX_CONFIG_CHARACTERS, MAX_CONFIG_LEVELS, MAX_CONFIG_VALUES
from doppler_engine.textfile import read_text


@dataclass
class SizeCounter:
    """Counts a shared part at each use, and stops at the first value past a limit."""

    what: str
    values: int = 0
    characters: int = 0

    def count(self, characters: int, level: int, values: int = 1) -> None:
        self.values += values
        self.characters += characters
        for amount, most, unit in (
            (level, MAX_CONFIG_LEVELS, "levels"),
            (self.values, MAX_CONFIG_VALUES, "values"),
            (self.characters, MAX_CONFIG_CHARACTERS, "characters"),
        ):
            if amount > most:
                cure = "" if unit == "levels" else "; prompts and schemas can have files of their own"
                raise InputError(f"{self.what} has more than {most:,} {unit}{cure}")

    def count_tree(self, node: Any, level: int = 0) -> None:
        self.count(len(node) if isinstance(node, str) else 0, level)
        if isinstance(node, dict):
            self.count(sum(len(str(key)) for key in node), level, values=0)
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            self.count_tree(child, level + 1)


# An unquoted `???`: Hydra's mark for a value that must be given later. Files cannot hold a NUL.
UNSET = "\0unset"

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
    "unset": r"\?\?\?",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.removeprefix(_TAG) in ("null", "bool", "int", "float", "str", "seq", "map")
    } | {_TAG + "unset": lambda loader, node: UNSET}

    def __init__(self, text: str, name: str) -> None:
        super().__init__(text)
        self._tally = SizeCounter(name)
        self._level = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Counts as it reads, so that a file is refused where it passes a limit."""
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        is_alias = self.check_event(yaml.AliasEvent)
        self._tally.count(0, self._level, values=int(not (is_key or is_alias)))
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if is_alias:
            self._count_again(node, self._level)
        return node

    def _count_again(self, node: Any, level: int) -> None:
        self._tally.count(0, level)
        for child in () if isinstance(node, yaml.ScalarNode) else node.value:
            self._count_again(child[1] if isinstance(child, tuple) else child, level + 1)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Keys are text, and appear once. That is settled before any `<<` brings in those of another mapping."""
        node, seen = super().compose_mapping_node(anchor), set()
        for index, (key, value) in enumerate(node.value):
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                node.value[index] = yaml.ScalarNode(_TAG + "str", key.value), value
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes whatever this reader or a YAML 1.1 reader would take for something other than text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "str", text, style=None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
for _name, _pattern in _PLAIN_SCALARS.items():
    for _resolver in (_Loader, _Dumper):
        _resolver.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: Path) -> Tree:
    name = f"{path}, with its aliases written out,"
    try:
        tree = _Loader(read_text(path, MAX_CONFIG_BYTES), name).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from error
    except (yaml.YAMLError, LookupError, ValueError) as error:  # PyYAML takes a tag, as in `!!bool x`, on trust
        raise InputError(f"{path}: not valid YAML ({error})") from error
    if tree is None:
        return {}
    if not isinstance(tree, dict):
        raise InputError(f"{path}: expected `key: value` lines at the top level")
    SizeCounter(name).count_tree(tree)
    # The copy expands aliases, so that overriding one use leaves the others alone.
    return dict(map_texts(tree, str))


def dump_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
