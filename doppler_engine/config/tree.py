"""Plain trees of dicts, lists and scalars, and their conversion to and from the config classes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

Tree = dict[str, Any]
KeyPath = tuple[str | int, ...]
K = TypeVar("K")
V = TypeVar("V")


@cache
def type_hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


class FrozenMap(Mapping[K, V]):
    """A read-only mapping that, unlike a mapping proxy, can be hashed and pickled."""

    def __init__(self, entries: Mapping[K, V]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: K) -> V:
        return self._entries[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def dotted(path: Sequence[str | int]) -> str:
    return ".".join(map(str, path))


def leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(child, (*path, key))
    else:
        yield path, node


def children(node: Any) -> list[tuple[str, Any]]:
    entries = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [(str(key), child) for key, child in entries]


def holders(node: Any, key: str, prefix: str = "") -> Iterator[tuple[str, Tree, str]]:
    """Each mapping that would hold a dotted key, with its own path and the key's last part. A * matches any item."""
    first, _, rest = key.partition(".")
    if not rest and isinstance(node, dict):
        yield prefix, node, first
    for name, child in children(node) if rest else ():
        if first in (name, "*"):
            yield from holders(child, rest, f"{prefix}{name}.")


def take_marks(node: Any, suffix: str, prefix: str = "") -> dict[str, Any]:
    """Remove the keys that end in `suffix`, and return their values by dotted key."""
    marks = {}
    for key, child in children(node):
        if key.endswith(suffix):
            marks[prefix + key.removesuffix(suffix)] = node.pop(key)
        else:
            marks |= take_marks(child, suffix, f"{prefix}{key}.")
    return marks


def map_texts(node: Any, edit: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: map_texts(child, edit) for key, child in node.items()}
    if isinstance(node, list):
        return [map_texts(child, edit) for child in node]
    return edit(node) if isinstance(node, str) else node


def is_deeper(node: Any, levels: int) -> bool:
    """Level by level, so that no nesting can exhaust the stack."""
    layer = [node]
    for _ in range(levels):
        holders = (each.values() if isinstance(each, dict) else each for each in layer)
        if not (layer := [child for holder in holders for child in holder if isinstance(child, dict | list)]):
            return False
    return True


def get_at(node: Any, path: Sequence[str | int]) -> Any:
    for key in path:
        node = node[key]
    return node


def set_at(node: Any, path: KeyPath, value: Any) -> None:
    get_at(node, path[:-1])[path[-1]] = value


def to_tree(view: Any) -> Any:
    if is_dataclass(view):
        tree = {field.name: to_tree(getattr(view, field.name)) for field in fields(view)}
        return {
            key: node for key, node in tree.items() if node is not None or key not in getattr(view, "OMITS_NONE", ())
        }
    if isinstance(view, Mapping):
        return {str(key): to_tree(value) for key, value in view.items()}
    if isinstance(view, tuple | list):
        return [to_tree(item) for item in view]
    return view


def from_tree(kind: Any, node: Any) -> Any:
    """Build a value of the annotated type `kind` from a tree that its schema has accepted."""
    if kind is object and isinstance(node, dict | list):  # JSON of any shape, frozen all the way down
        kind = Mapping[str, object] if isinstance(node, dict) else tuple[object, ...]
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return from_tree(next(choice for choice in arguments if _fits(choice, node)), node)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: from_tree(hint, node.get(name)) for name, hint in type_hints(kind).items()})
    if origin is tuple:
        return tuple(from_tree(arguments[0], item) for item in node)
    if origin is Mapping:
        return FrozenMap({from_tree(arguments[0], key): from_tree(arguments[1], value) for key, value in node.items()})
    return kind(node) if kind in (int, float) else node


def _fits(kind: Any, node: Any) -> bool:
    if is_dataclass(kind):
        # A choice is known by its name or its op, or else by its keys.
        if not isinstance(node, dict):
            return False
        hints, tag = type_hints(cast(Any, kind)), next((key for key in ("name", "op") if key in node), None)
        return _fits(hints[tag], node[tag]) if tag else node.keys() <= hints.keys()
    if get_origin(kind) in (Union, UnionType):
        return any(_fits(choice, node) for choice in get_args(kind))
    if get_origin(kind) is Literal:
        return node in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(node, list)
    if get_origin(kind) is Mapping:
        return isinstance(node, dict)
    return isinstance(node, int | float if kind in (int, float) else kind)
