"""safetensors files: checked by the library, then read through short-lived memory maps."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from doppler_engine.artifacts.formats import STORAGE, Format, stored_shape
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError

_FORMATS: dict[str, Format] = {"F32": "f32", "F16": "f16", "BF16": "bf16", "U8": "u8", "BOOL": "u8"}


@dataclass(frozen=True, eq=False)
class FileTensor(Tensor):
    path: Path
    offset: int

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        # A map of its own leaves the process's memory when the caller drops the piece.
        shape = (stop - start, *stored_shape(self.format, self.shape)[1:])
        return np.asarray(np.memmap(self.path, STORAGE[self.format], "r", self.offset + start * self.row_bytes, shape))


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise InputError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
            with safe_open(path, framework="numpy"):
                header_bytes = int.from_bytes(prefix, "little")
            header = json.loads(file.read(header_bytes))
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}); fetch it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    header.pop("__metadata__", None)
    tensors: dict[str, Tensor] = {}
    for name, entry in header.items():
        if entry["dtype"] not in _FORMATS:
            raise InputError(f"{path}: {name} is stored as {entry['dtype']}; supported: {', '.join(_FORMATS)}")
        offset = 8 + header_bytes + entry["data_offsets"][0]
        tensors[name] = FileTensor(name, tuple(entry["shape"]), _FORMATS[entry["dtype"]], path, offset)
    return tensors
