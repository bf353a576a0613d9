"""Safetensors checkpoints. The library validates each file, and we read its header for the offsets."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.manifest import FileSpan, Manifest, TensorEntry, add_tensors, inside_name
from doppler_engine.artifacts.stored_checkpoint import INDEX, StoredCheckpoint, open_tensor
from doppler_engine.artifacts.tensor import RAW
from doppler_engine.errors import InputError, reading

_SINGLE = "model.safetensors"
_DTYPES = {name: name for name in ("F32", "F16", "BF16", "U8", "I8", "I32", "I64")}
_DTYPES |= {"BOOL": "U8", "F8_E4M3": "E4M3", "F8_E8M0": "U8"}


class SafetensorsCheckpoint(StoredCheckpoint):
    def _describe(self) -> Manifest:
        self.folder.fetch(names := self._weight_files())
        if names == [_SINGLE] and not self.folder.has(_SINGLE):
            raise InputError(
                f"{self.source} lacks the file {_SINGLE}; only safetensors weights are read, never pickles"
            )
        tensors: dict[str, TensorEntry] = {}
        for name in names:
            path = self.folder.file(name)
            add_tensors(tensors, _read_header(path, name), path)
        return Manifest("safetensors", tuple(map(self.listing, names)), self.auxiliary_files(), tensors)

    def _weight_files(self) -> list[str]:
        if self.stored:
            return [file.name for file in self.stored.manifest.weights]
        if self.folder.has(_SINGLE) or not (index := self.json(INDEX)):
            return [_SINGLE]
        shards, origin = index.get("weight_map"), self.folder.path / INDEX
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise InputError(f"{origin} has no weight_map from tensors to files")
        return [inside_name(name, origin) for name in sorted(set(shards.values()))]


def read_arrays(path: Path) -> dict[str, Floats]:
    """Every tensor of a small file, copied into memory."""
    entries = _read_header(path, path.name)
    if odd := [
        name for name, entry in entries.items() if not entry.shape or not entry.size or entry.dtype.lower() in RAW
    ]:
        raise InputError(f"{path}: {odd[0]} is not an array of floats")
    return {name: open_tensor(name, entry, path.parent).whole().copy() for name, entry in entries.items()}


def _read_header(path: Path, file_name: str) -> dict[str, TensorEntry]:
    with reading(path):
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_bytes))
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or damaged ({error}); fetch it again") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{path}: {name} is stored as {entry['dtype']}; supported: {', '.join(_DTYPES)}")
        start, stop = entry["data_offsets"]
        span = FileSpan(file_name, 8 + header_bytes + start, stop - start)
        tensors[name] = TensorEntry(_DTYPES[entry["dtype"]], tuple(entry["shape"]), "row", (span,))
    return tensors
