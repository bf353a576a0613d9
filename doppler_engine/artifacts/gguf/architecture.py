"""An architecture is a file in conf/gguf that maps GGUF's metadata and tensor names back to Transformers'."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.extending import read_extended
from doppler_engine.artifacts.gguf.metadata import Metadata
from doppler_engine.bundled import CONF
from doppler_engine.errors import InputError


@dataclass(frozen=True)
class GgufArchitecture:
    """conf/gguf/_common.yaml says what the fields mean."""

    name: str
    only_with: str | None
    constants: dict[str, Any]
    settings: dict[str, str]
    optional_settings: dict[str, str]
    tensor_flags: dict[str, str]
    rules: list[str]
    harmless: list[str]
    stop_tokens: list[str]
    tensors: dict[str, Any]
    layer_prefix: str
    layer_tensors: dict[str, Any]


def find_architecture(metadata: Metadata) -> GgufArchitecture:
    name = metadata.required("general.architecture", str)
    if (purpose := metadata.optional("general.type", str)) not in (None, "model"):
        raise InputError(f"{metadata.origin} is not a language model: its general.type is {purpose!r}")
    known = [_read(path) for path in sorted((CONF / "gguf").glob("[!_]*.yaml"))]
    fitting = [
        each for each in known if each.name == name and (not each.only_with or metadata.raw(f"{name}.{each.only_with}"))
    ]
    if not fitting:
        names = ", ".join(sorted({each.name for each in known}))
        raise InputError(f"{metadata.origin}: the GGUF architecture {name!r} is not supported; supported: {names}")
    return max(fitting, key=lambda each: bool(each.only_with))


def _read(path: Path) -> GgufArchitecture:
    def without_removed(section: Any) -> Any:
        return (
            {key: each for key, each in section.items() if each is not None} if isinstance(section, dict) else section
        )

    return GgufArchitecture(**{name: without_removed(section) for name, section in read_extended(path).items()})
