"""An architecture is a file in conf/gguf that maps GGUF's metadata and tensor names back to Transformers'."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from doppler_engine.artifacts.gguf.metadata import Metadata
from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import InputError


@dataclass(frozen=True)
class Architecture:
    """conf/gguf/base.yaml says what the fields mean."""

    name: str | None
    only_with: str | None
    constants: dict[str, Any]
    settings: dict[str, str | None]
    optional_settings: dict[str, str | None]
    tensor_flags: dict[str, str | None]
    rules: list[str]
    harmless: list[str]
    stop_tokens: list[str]
    tensors: dict[str, Any]
    layer_prefix: str
    layer_tensors: dict[str, Any]


def find_architecture(metadata: Metadata) -> Architecture:
    name = metadata.required("general.architecture", str)
    if (purpose := metadata.optional("general.type", str)) not in (None, "model"):
        raise InputError(f"{metadata.origin} is not a language model: its general.type is {purpose!r}")
    known = [Architecture(**_fields(path.stem)) for path in sorted((CONF / "gguf").glob("*.yaml"))]
    fitting = [
        each for each in known if each.name == name and (not each.only_with or metadata.raw(f"{name}.{each.only_with}"))
    ]
    if not fitting:
        names = ", ".join(sorted({each.name for each in known if each.name}))
        raise InputError(f"{metadata.origin}: the GGUF architecture {name!r} is not supported; supported: {names}")
    return max(fitting, key=lambda each: bool(each.only_with))


@cache
def _fields(stem: str) -> dict[str, Any]:
    """A mapping adds to the one that it inherits, and any other value takes its place."""
    own = read_yaml(CONF / "gguf" / f"{stem}.yaml")
    inherited = _fields(parent) if (parent := own.pop("extends")) else {}
    return inherited | {
        key: inherited.get(key, {}) | value if isinstance(value, dict) else value for key, value in own.items()
    }
