"""`model.quantize`: quantising a checkpoint's matrices as their rows are read."""

import logging
import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, round_up
from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.k_quants import encode_q4_k, encode_q5_k, encode_q6_k
from doppler_engine.artifacts.manifest import is_transposed, role_of
from doppler_engine.artifacts.q4_k_m import FormatMix
from doppler_engine.artifacts.random_checkpoint import RandomCheckpoint
from doppler_engine.artifacts.tensor import BLOCKS, STORAGE, Format, Tensor, bits_per_value, row_ranges, stored_shape
from doppler_engine.artifacts.views import Permuted, entry, transposed
from doppler_engine.errors import InputError, refuse

log = logging.getLogger(__name__)

_SMALL = 1024
# Few enough values to stay in a core's cache, and enough for NumPy to leave the GIL alone most of the time.
_JOB_VALUES = 1 << 18
_MAX_THREADS = 8
# A block's f16 scale overflows not far above this.
_LARGEST = 1e6
_POOL_ROWS = 16
_K_ENCODERS = {"q4_k": encode_q4_k, "q5_k": encode_q5_k, "q6_k": encode_q6_k}


class Quantizer:
    def __init__(self, checkpoint: Checkpoint, setting: Literal["q8_0", "q4_k", "q4_k_m"]) -> None:
        self._checkpoint = checkpoint
        self._setting = setting
        self._tensors: dict[Tensor, Tensor] = {}
        self._said: set[str] = set()

    def __call__(self, tensor: Tensor, name: str) -> Tensor:
        if tensor not in self._tensors:
            self._tensors[tensor] = self._quantized(name, tensor)
        return self._tensors[tensor]

    def _quantized(self, name: str, tensor: Tensor) -> Tensor:
        role = role_of(name)
        if role in ("norm", "router", "other") or len(tensor.shape) < 2 or math.prod(tensor.shape) < _SMALL:
            return tensor
        if not is_transposed(name, self._model_type):
            return self._encoded(tensor, name)
        if len(tensor.shape) > 2:
            raise refuse("model.quantize", f"{name} is a stack of transposed matrices, which cannot be encoded")
        # Blocks must run along the inputs, as they would in any other model.
        return transposed(self._encoded(transposed(tensor), name))

    def _format(self, name: str, columns: int) -> Format:
        if self._setting == "q4_k_m":
            return self._mix.format(name, columns)
        # Quantisation error in these two goes straight into the logits.
        return "q8_0" if role_of(name) in ("embedding", "lm_head") else self._setting

    def _encoded(self, tensor: Tensor, name: str) -> Tensor:
        format = self._format(name, tensor.shape[-1])
        if (held := (tensor.compact if isinstance(tensor, Permuted) else tensor).format) in BLOCKS:
            if bits_per_value(held) <= bits_per_value(format):
                self._say(f"matrices in {held} stay so, since {format} is no smaller")
                return tensor
            self._say(f"matrices in {held} are encoded again as {format}, which adds to their error")
        encoded = _Pooled if isinstance(self._checkpoint, RandomCheckpoint) else Encoded
        return encoded(tensor.name, tensor.shape, format, tensor)

    @cached_property
    def _mix(self) -> FormatMix:
        return FormatMix(self._checkpoint)

    @cached_property
    def _model_type(self) -> str:
        return str(self._checkpoint.json("config.json").get("model_type"))

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.info("model.quantize: %s", notice)


@dataclass(frozen=True, eq=False)
class Encoded(Tensor):
    original: Tensor

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        return _encoded_rows(self, start, stop)


@dataclass(frozen=True, eq=False)
class _Pooled(Encoded):
    """Random weights for benchmarks. Only a few rows are quantised, and the others reuse their blocks."""

    @cached_property
    def _pool(self) -> NDArray[np.uint8]:
        matrix = self.original if len(self.shape) == 2 else entry(self.original, 0)
        rows = encode(matrix.widened(0, min(_POOL_ROWS, matrix.shape[0])), self.format)
        return rows.reshape(len(rows), -1, BLOCKS[self.format].size)

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        # So few blocks to a row would make rows repeat.
        if self.shape[-1] < 8 * BLOCKS[self.format].values and math.prod(self.shape) < 16 * _JOB_VALUES:
            return super().stored(start, stop)
        rows, blocks, size = self._pool.shape
        each = math.prod(self.shape[1:-1])
        mixed = np.arange(start * each, stop * each, dtype=np.uint32) + np.uint32(zlib.crc32(self.name.encode()))
        mixed *= np.uint32(0x9E3779B1)
        factors = np.asarray(np.random.PCG64(0).random_raw(blocks)).astype(np.uint32) | 1
        choices = (((mixed ^ (mixed >> 15))[:, None] * factors) >> 16) * rows >> 16
        taken = self._pool.reshape(-1, size).take(choices * blocks + np.arange(blocks, dtype=np.uint32), axis=0)
        return np.asarray(taken).reshape(stop - start, *stored_shape(self.format, self.shape)[1:])


# Views of one expert, or of one part of a fused matrix, ask for the same rows in turn.
@lru_cache(maxsize=2)
def _encoded_rows(tensor: Encoded, start: int, stop: int) -> NDArray[np.uint8]:
    values = tensor.original.widened(start, stop)
    if not -_LARGEST < values.min() <= values.max() < _LARGEST:
        raise InputError(f"{tensor.name} has values that are not finite, or too large for {tensor.format}")
    encoded = encode(values, tensor.format)
    encoded.flags.writeable = False
    return encoded


def encode(values: Floats, format: Format) -> NDArray[np.uint8]:
    """Quantises to blocks, in the shape that `stored_shape` gives. A block's bytes depend only on its values."""
    rows, block = values.reshape(-1, values.shape[-1]), BLOCKS[format]
    encoded = np.empty(stored_shape(format, rows.shape), STORAGE[format])
    padding = round_up(rows.shape[1], block.values) - rows.shape[1]

    def work(job: tuple[int, int]) -> None:
        padded = np.pad(rows[slice(*job)], ((0, 0), (0, padding)))
        blocks = (
            _K_ENCODERS[format](padded.reshape(-1, block.values)) if format in _K_ENCODERS else _by_gguf(padded, format)
        )
        encoded[slice(*job)] = blocks.reshape(len(padded), -1)

    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(work, row_ranges(0, len(rows), max(1, _JOB_VALUES // rows.shape[1]))))
    return encoded.reshape(stored_shape(format, values.shape))


def _by_gguf(rows: Floats, format: Format) -> NDArray[np.uint8]:
    import gguf  # slow to import, and most runs do not need it

    # The package loops over rows in Python, so it gets one long row.
    return np.asarray(gguf.quantize(rows.reshape(1, -1), gguf.GGMLQuantizationType[format.upper()]))
