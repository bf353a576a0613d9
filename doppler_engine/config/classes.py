"""Frozen dataclasses made from the schemas, so that each field is written once. `$anchor` names a class."""

import sys
from collections.abc import Mapping
from dataclasses import make_dataclass
from functools import reduce
from operator import or_
from typing import Any, Literal

from doppler_engine.config.migrate import retired_attributes
from doppler_engine.config.schema import load_schema
from doppler_engine.config.tree import get_at

_SCALARS = {"boolean": bool, "integer": int, "null": None, "number": float, "string": str}
_classes: dict[int, Any] = {}  # by the identity of their schema, which is loaded once


def define(module: str, schema: dict[str, Any], name: str, bases: tuple[type, ...] = ()) -> Any:
    """The type of what a schema accepts. `name` serves a mapping that has no `$anchor`."""
    if "$ref" in schema:
        file, _, pointer = schema["$ref"].partition("#")
        return define(module, get_at(load_schema(file), pointer.split("/")[1:]), name)
    name, kind = schema.get("$anchor", name), schema.get("type")
    if "allOf" in schema:
        found = _union([define(module, choice["then"], name) for choice in schema["allOf"]])
    elif "properties" in schema:
        fields = [(key, define(module, field, f"{name}_{key}")) for key, field in schema["properties"].items()]
        if not (found := _classes.get(id(schema))):
            retired = retired_attributes(name)
            found = _classes[id(schema)] = make_dataclass(name, fields, bases=bases, namespace=retired, frozen=True)
            found.__module__ = module
    elif values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        found = Literal[tuple(values)] if isinstance(values[0], str) else type(values[0])
    elif kind == "array":
        found = tuple[define(module, schema.get("items", {}), name), ...]  # type: ignore[misc]
    elif kind == "object":
        keys, others = int if "propertyNames" in schema else str, schema.get("additionalProperties")
        found = Mapping[keys, define(module, others, name) if isinstance(others, dict) else object]  # type: ignore[misc, valid-type]
    elif isinstance(kind, str):
        found = _SCALARS[kind]
    else:
        choices = schema.get("anyOf") or [{"type": each} for each in kind or ()]
        found = _union([define(module, choice, name) for choice in choices] or [object])
    if "$anchor" in schema or ("properties" in schema and "allOf" not in schema):
        setattr(sys.modules[module], name, found)
    return found


def _union(choices: list[Any]) -> Any:
    """Where any text will do, `auto` needs no type of its own."""
    kept = [each for each in choices if not (str in choices and getattr(each, "__origin__", None) is Literal)]
    return reduce(or_, kept)
