"""Seeded random weights in a named shape: benchmarks at any size, with nothing to download."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.errors import refuse

PREFIX = "random:"
# Drawing billions of values would take longer than the benchmark. Each row is a window into a pool of this many.
_POOL = 1 << 20
_MATRIX_DEVIATION = 0.02


@dataclass(frozen=True, eq=False)
class _RandomTensor(Tensor):
    pool: NDArray[np.uint16]

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        windows = np.lib.stride_tricks.sliding_window_view(self.pool, self.shape[-1] if self.shape[1:] else 1)
        first = int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:4], "little")
        rows = math.prod(self.shape[1:-1])
        # An odd stride visits every window before any comes round again.
        offsets = (first + np.arange(start * rows, stop * rows, dtype=np.int64) * 648_391) % _POOL
        return windows[offsets].reshape(stop - start, *self.shape[1:])


class RandomCheckpoint(Checkpoint):
    def __init__(self, source: str, seed: int) -> None:
        super().__init__(source, None)
        shapes = {path.stem: path for path in sorted((CONF / "shapes").glob("*.yaml"))}
        shape = source.removeprefix(PREFIX)
        if shape not in shapes:
            raise refuse("model.source", f"there is no shape {shape!r} (known: {', '.join(shapes)})")
        self._path = shapes[shape]
        self._tensors: dict[str, Tensor] = {}
        self._settings = read_yaml(shapes[shape])
        # Raw words of a bit generator, unlike NumPy's distributions, stay the same from release to release.
        uniform = np.random.PCG64(seed).random_raw(2 * _POOL) / 2.0**63 - 1
        self._matrix_pool = _as_bf16(uniform * math.sqrt(3) * _MATRIX_DEVIATION)
        self._gain_pool = _as_bf16(1 + uniform / 10)

    def text(self, name: str) -> str | None:
        if name != "tokenizer.json":
            return None
        # Made-up words, so that a benchmark pays for text as a real run does.
        words = {f"w{token}": token for token in range(self._settings["vocab_size"])}
        model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
        return json.dumps({"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}})

    def json(self, name: str) -> dict[str, Any]:
        if name != "config.json":
            return {}
        self.files_read.append(self._path)
        return self._settings

    def tensor_names(self) -> set[str]:
        return set()

    def _original(self, name: str, shape: tuple[int, ...]) -> Tensor:
        pool = self._gain_pool if len(shape) == 1 else self._matrix_pool
        return self._tensors.setdefault(name, _RandomTensor(name, shape, "bf16", pool))


def random_matrix(*shape: int) -> Tensor:
    """Random weights, scaled so that multiplying by it keeps the input's magnitude."""
    uniform = np.random.PCG64(0).random_raw(2 * _POOL) / 2.0**63 - 1
    return _RandomTensor("random", shape, "bf16", _as_bf16(uniform * math.sqrt(3 / shape[-1])))


def _as_bf16(values: NDArray[np.float64]) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
