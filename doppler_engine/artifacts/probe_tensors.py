"""The safetensors files that probes leave in a run folder: one for each sample, and one with the means."""

import json
from collections.abc import Collection, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from doppler_engine.errors import InputError, reading
from doppler_engine.storage import upgraded, version_of

PROBE_TENSORS = "probes"
PROBE_MEANS = f"{PROBE_TENSORS}/means.safetensors"
EVERY_RECORD = "all"  # the one group of a mean by no field
_FORMAT = "probe_tensors"


class ProbeFile(NamedTuple):
    """`about["tensors"]` has the probe, stage, layer and dims behind each name, and for a mean its group."""

    tensors: dict[str, NDArray[Any]]
    about: dict[str, Any]

    def encoded(self) -> bytes:
        # One key, since the library writes several in a random order.
        return save(self.tensors, {"doppler": json.dumps({"format_version": version_of(_FORMAT), **self.about})})


def read_probe_file(path: Path, names: Collection[str] | None = None) -> ProbeFile:
    """With only the named tensors, or with all."""
    with reading(path):
        try:
            with safe_open(path, framework="numpy") as file:
                about = json.loads(file.metadata()["doppler"])
                tensors = {name: file.get_tensor(name) for name in (file.keys() if names is None else names)}
            return ProbeFile(tensors, upgraded(about, _FORMAT, about["format_version"], path))
        except (SafetensorError, LookupError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged, or no probe wrote it ({error})") from error


def probe_tensor_file(folder: Path, number: int) -> Path:
    return folder / PROBE_TENSORS / f"{number:06}.safetensors"


def probe_tensor_files(folder: Path) -> list[Path]:
    """In the order of their samples."""
    return list(takewhile(Path.is_file, (probe_tensor_file(folder, number) for number in count())))


def tensor_name(probe: str, layer: int | None) -> str:
    return probe if layer is None else f"{probe}.{layer}"


def group_name(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def group_of(field: str | None, metadata: Any) -> str:
    """The group in whose mean a record counts."""
    if field is None:
        return EVERY_RECORD
    if not isinstance(value := metadata.get(field) if isinstance(metadata, Mapping) else None, str | int):
        found = "it has none" if value is None else f"it is {value!r:.60}"
        raise InputError(f"a probe takes its mean by the field {field!r}, which must be a text or an integer; {found}")
    return group_name(value)


class ProbeMeans:
    """Samples count alike, and are added in their order, so a sharded job has the unsplit one's bytes."""

    def __init__(self) -> None:
        self._sums: dict[str, NDArray[np.float64]] = {}
        self._described: dict[str, dict[str, Any]] = {}

    def add(self, sample: ProbeFile) -> None:
        for name, described in sample.about["tensors"].items():
            if "group" in described and len(rows := sample.tensors[name]):
                key = f"{name}/{described['group']}"
                self._sums[key] = self._sums.get(key, 0.0) + rows[0].astype(np.float64)
                self._described.setdefault(key, described | {"samples": 0})["samples"] += 1

    def encoded(self) -> bytes | None:
        means = {key: (total / self._described[key]["samples"]).astype(np.float32) for key, total in self._sums.items()}
        return ProbeFile(dict(means), {"tensors": self._described}).encoded() if means else None
