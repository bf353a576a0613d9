"""The adapter manifests of Doppler (JavaScript), with their tensors inline or in a safetensors file."""

import base64
import io
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.adapters.adapter import LowRank, Target, paired, refuse_other_rank
from doppler_engine.artifacts.digests import file_digest
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.manifest import inside_name
from doppler_engine.artifacts.rdrr.blake import hex_digest
from doppler_engine.artifacts.safetensors import read_arrays
from doppler_engine.artifacts.tensor import STORAGE, widen
from doppler_engine.config.schema import refuse_invalid
from doppler_engine.errors import InputError

_TENSOR = re.compile(r"layers?\.(\d+)\.(\w+)\.lora_([ab])", re.IGNORECASE | re.ASCII)
_ALIASES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"} | dict.fromkeys(
    ("gateup", "gateup_proj"), "gate_up_proj"
)
_ROLES = {
    "q_proj": ("query",),
    "k_proj": ("key",),
    "v_proj": ("value",),
    "o_proj": ("attention_out",),
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "gate_up_proj": ("gate", "up"),
}


def read_updates(folder: Folder, manifest: dict[str, Any]) -> tuple[dict[Target, LowRank], Path | None]:
    """The adapter's updates, and its weights file unless the tensors are inline."""
    refuse_invalid(_without_numbers(manifest), "adapter_manifest.json", "it is not an adapter manifest: ")
    if ("weightsPath" in manifest) == bool(manifest.get("tensors")):
        raise InputError("it needs either weightsPath or tensors")
    path = _weights_file(folder, manifest) if "weightsPath" in manifest else None
    tensors = list(read_arrays(path).items()) if path else _inline_tensors(manifest)
    halves: dict[tuple[str, str], Floats] = {}
    for name, values in tensors:
        match = _TENSOR.fullmatch(name)
        module = _ALIASES.get(match[2].lower(), match[2].lower()) if match else None
        if not match or module not in _ROLES:
            raise InputError(f"its tensor {name} is not named layer.N.MODULE.lora_a or lora_b")
        if module not in manifest["targetModules"]:
            raise InputError(f"its tensor {name} is for {module}, which targetModules leaves out")
        if (key := (f"layer.{int(match[1])}.{module}", match[3].lower())) in halves:
            raise InputError(f"it holds {name} twice")
        halves[key] = values
    return _updates(paired(halves), manifest), path


def _without_numbers(manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest without its inline data, which would take minutes to validate."""
    if not isinstance(tensors := manifest.get("tensors"), list):
        return manifest
    return manifest | {
        "tensors": [each | {"data": []} if isinstance(each, dict) and "data" in each else each for each in tensors]
    }


def _updates(matrices: dict[str, tuple[Floats, Floats]], manifest: dict[str, Any]) -> dict[Target, LowRank]:
    updates: dict[Target, LowRank] = {}
    for name, (a, b) in matrices.items():
        _, layer, module = name.split(".")
        refuse_other_rank(name, a, b, manifest["rank"])
        for role, rows in zip(_ROLES[module], np.array_split(b, len(_ROLES[module])), strict=True):
            if (int(layer), role) in updates:
                raise InputError(f"{name} and {updates[int(layer), role].name} adapt the same projection")
            updates[int(layer), role] = LowRank(name, a, rows, manifest["alpha"] / manifest["rank"])
    if lacking := sorted(set(manifest["targetModules"]) - {name.rpartition(".")[2] for name in matrices}):
        raise InputError(f"targetModules lists {lacking[0]}, for which it has no tensors")
    return updates


def _weights_file(folder: Folder, manifest: dict[str, Any]) -> Path:
    if (format := manifest.get("weightsFormat", "safetensors")) != "safetensors":
        raise InputError(f"its weightsFormat is {format}; only safetensors and inline tensors are read")
    name = inside_name(manifest["weightsPath"].removeprefix("./"), "weightsPath")
    folder.fetch([name])
    folder.refuse_link_out(name)
    path = folder.file(name)
    if (size := path.stat().st_size) != manifest.get("weightsSize", size):
        raise InputError(f"{path} has {size:,} bytes, but weightsSize is {manifest['weightsSize']:,}")
    if "checksum" in manifest:
        _refuse_other_checksum(path, file_digest(path, _algorithm(manifest)), manifest)
    return path


def _inline_tensors(manifest: dict[str, Any]) -> list[tuple[str, Floats]]:
    tensors = [(entry["name"], _inline(entry)) for entry in manifest["tensors"]]
    if "checksum" in manifest:
        joined = b"".join(values.astype("<f4").tobytes() for _, values in tensors)
        _refuse_other_checksum("its inline data", hex_digest(io.BytesIO(joined), _algorithm(manifest)), manifest)
    return tensors


def _inline(entry: dict[str, Any]) -> Floats:
    name, shape, format = entry["name"], [int(size) for size in entry["shape"]], entry.get("dtype", "f32")
    if ("data" in entry) == ("base64" in entry):
        raise InputError(f"its tensor {name} needs either data or base64; opfsPath and url are not followed")
    try:
        if "data" in entry:
            values = np.array(entry["data"], np.float32)
        else:
            values = widen(np.frombuffer(base64.b64decode(entry["base64"], validate=True), STORAGE[format]), format)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"its tensor {name} does not hold {format} numbers") from error
    if values.size != math.prod(shape):
        raise InputError(f"its tensor {name} has {values.size} numbers, but the shape {shape}")
    return values.reshape(shape)


def _algorithm(manifest: dict[str, Any]) -> Any:
    return manifest.get("checksumAlgorithm", "sha256")


def _refuse_other_checksum(what: object, actual: str, manifest: dict[str, Any]) -> None:
    if actual != manifest["checksum"].lower():
        raise InputError(f"{what} has the checksum {actual}, but the manifest expects {manifest['checksum']}")
