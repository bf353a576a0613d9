"""Type stubs for the config classes, which are made from the schemas when they are imported."""

import dataclasses
import json
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin

from doppler_engine.config.root import TaskConfig
from doppler_engine.tasks.registry import BUNDLED

MODULES = ["doppler_engine.config.sections", *(f"doppler_engine.tasks.{task}.config" for task in BUNDLED)]
HEAD = "# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this."


def stub(module):
    imports = {}

    def named(kind):
        if kind.__module__ not in ("builtins", module.__name__):
            imports.setdefault(kind.__module__, set()).add(name := kind.__name__ if kind is not Literal else "Literal")
            return name
        return kind.__name__

    def spelled(kind):
        origin, parts = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            return " | ".join(map(spelled, parts))
        if origin:
            inner = map(json.dumps if origin is Literal else spelled, parts)
            return f"{named(origin)}[{', '.join(inner)}]"
        return "..." if kind is ... else "None" if kind is type(None) else named(kind)

    blocks, aliases = [], {}
    for name, kind in vars(module).items():
        if dataclasses.is_dataclass(kind) and kind.__module__ == module.__name__:
            base = f"({named(TaskConfig)})" if issubclass(kind, TaskConfig) else ""
            fields = (
                f"    {each.name}: {aliases.get(each.type) or spelled(each.type)}" for each in dataclasses.fields(kind)
            )
            blocks.append("\n".join([f"@{named(dataclasses.dataclass)}(frozen=True)", f"class {name}{base}:", *fields]))
        elif get_origin(kind):
            blocks.append(f"{name} = {spelled(kind)}")
            aliases[kind] = name
    lines = [f"from {source} import {', '.join(sorted(names))}" for source, names in sorted(imports.items())]
    return "\n".join([HEAD, *lines, "", "\n\n".join(blocks)]) + "\n"


def render():
    """The text of each stub, by its path."""
    return {Path(module.__file__).with_suffix(".pyi"): stub(module) for module in map(import_module, MODULES)}
