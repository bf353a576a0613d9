"""`model.quantize`: quantising a checkpoint's matrices as their rows are read, and the Q4_K encoder."""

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
from doppler_engine.artifacts.manifest import Role, is_transposed, role_of
from doppler_engine.artifacts.random_checkpoint import RandomCheckpoint
from doppler_engine.artifacts.tensor import BLOCKS, STORAGE, Format, Tensor, bits_per_value, row_ranges, stored_shape
from doppler_engine.artifacts.views import entry, transposed
from doppler_engine.errors import InputError, refuse

log = logging.getLogger(__name__)

_SMALL = 1024
# Few enough values to stay in a core's cache, and enough for NumPy to leave the GIL alone most of the time.
_JOB_VALUES = 1 << 18
_MAX_THREADS = 8
# A block's f16 scale overflows not far above this.
_LARGEST = 1e6
_POOL_ROWS = 16

# Q4_K: a block has 8 groups of 32 four-bit codes, and each group has two six-bit factors.
_GROUP = 32
_GROUPS = 8
_TOP_CODE = 15
_TOP_FACTOR = 63
# The code ranges onto which a group's values are tried. Those past 0 or 15 clip an extreme value.
_TRIALS = ((0.0, 15.0), (-0.45, 15.0), (0.0, 15.45), (-0.45, 15.45))


class Quantizer:
    def __init__(self, checkpoint: Checkpoint, format: Literal["q8_0", "q4_k"]) -> None:
        self._checkpoint = checkpoint
        self._format: Format = format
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
            return self._encoded(tensor, role)
        if len(tensor.shape) > 2:
            raise refuse("model.quantize", f"{name} is a stack of transposed matrices, which cannot be encoded")
        # Blocks must run along the inputs, as they would in any other model.
        return transposed(self._encoded(transposed(tensor), role))

    def _encoded(self, tensor: Tensor, role: Role) -> Tensor:
        # Quantisation error in these two goes straight into the logits.
        format: Format = "q8_0" if role in ("embedding", "lm_head") else self._format
        if tensor.format in BLOCKS:
            if bits_per_value(tensor.format) <= bits_per_value(format):
                self._say(f"matrices in {tensor.format} stay so, since {format} is no smaller")
                return tensor
            self._say(f"matrices in {tensor.format} are encoded again as {format}, which adds to their error")
        encoded = _Pooled if isinstance(self._checkpoint, RandomCheckpoint) else Encoded
        return encoded(tensor.name, tensor.shape, format, tensor)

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
        blocks = encode_q4_k(padded.reshape(-1, block.values)) if format == "q4_k" else _encode_q8_0(padded)
        encoded[slice(*job)] = blocks.reshape(len(padded), -1)

    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(work, row_ranges(0, len(rows), max(1, _JOB_VALUES // rows.shape[1]))))
    return encoded.reshape(stored_shape(format, values.shape))


def _encode_q8_0(rows: Floats) -> NDArray[np.uint8]:
    import gguf  # slow to import, and most runs do not need it

    # The package loops over rows in Python, so it gets one long row.
    return np.asarray(gguf.quantize(rows.reshape(1, -1), gguf.GGMLQuantizationType.Q8_0))


def encode_q4_k(values: Floats) -> NDArray[np.uint8]:
    """From [block, 256] to [block, 144]. A value is `step * code - depth`, with the step and depth of its group of 32.

    Arrays are [index in the group, group], so every sum adds whole rows in one order. With nothing but IEEE
    arithmetic, a block's bytes depend on neither the machine nor the blocks beside it.
    """
    x = np.ascontiguousarray(values.reshape(-1, _GROUP).T)
    steps, depths = _fit(x)
    step_units, step_factors = _shared_unit(steps)
    depth_units, depth_factors = _shared_unit(depths)
    # The codes are chosen for the steps and depths as they are stored, so they make up for some of that rounding.
    codes = _codes(x, (step_units * step_factors).ravel(), (depth_units * depth_factors).ravel())
    pairs = codes.astype(np.uint8).T.reshape(-1, _GROUPS // 2, 2, _GROUP)
    factors = np.stack([step_factors, depth_factors], axis=1).astype(np.uint8)
    early, late = np.split(factors, 2, axis=2)
    parts = (
        step_units.view(np.uint8),
        depth_units.view(np.uint8),
        early | (late >> 4 << 6),
        (late[:, 0] & 15) | (late[:, 1] << 4),
        pairs[:, :, 0] | (pairs[:, :, 1] << 4),
    )
    return np.concatenate([part.reshape(len(values), -1) for part in parts], axis=1)


def _fit(x: Floats) -> tuple[Floats, Floats]:
    """Each group's step and depth: the best of the trials' least-squares fits."""
    # A depth cannot be negative, so code 0 never stands above zero.
    low = np.minimum(x.min(axis=0), 0)
    extent, total = x.max(axis=0) - low, x.sum(axis=0)
    best_steps, best_depths, best_gains = extent / _TOP_CODE, -low, np.full_like(low, -np.inf)
    for first, last in _TRIALS:
        steps = extent / (last - first)
        codes = _codes(x, steps, first * steps - low)
        count, weighted = codes.sum(axis=0), (codes * x).sum(axis=0)
        squares = np.square(codes, out=codes).sum(axis=0)
        steps = _ratio(_GROUP * weighted - count * total, _GROUP * squares - count * count)
        depths = np.maximum((steps * count - total) / _GROUP, 0)
        steps = np.where(depths > 0, steps, _ratio(weighted, squares))
        gains = steps * weighted - depths * total  # by how much the squared error is below that of zeros
        better = gains > best_gains
        for best, new in ((best_steps, steps), (best_depths, depths), (best_gains, gains)):
            np.copyto(best, new, where=better)
    return best_steps, best_depths


def _codes(x: Floats, steps: Floats, depths: Floats) -> Floats:
    codes = x + depths
    codes *= _ratio(np.float32(1), steps)
    return np.clip(np.rint(codes, out=codes), 0, _TOP_CODE, out=codes)


def _shared_unit(amounts: Floats) -> tuple[NDArray[np.float16], Floats]:
    """A block's eight steps or depths, as one f16 unit and 6-bit multiples of it."""
    amounts = amounts.reshape(-1, _GROUPS)
    exact = amounts.max(axis=1, keepdims=True) / _TOP_FACTOR
    units = exact.astype("<f2")
    # Tiny units are subnormal and coarse. One that was rounded down would put the largest amount out of reach.
    units = np.where(units < exact, np.nextafter(units, np.float16(np.inf)), units)
    return units, np.clip(np.rint(_ratio(amounts, units.astype(np.float32))), 0, _TOP_FACTOR)


def _ratio(above: Floats | np.float32, below: Floats) -> Floats:
    """A division that gives zero where `below` is too small, as in a group of equal values."""
    shape = np.broadcast_shapes(above.shape, below.shape)
    return np.divide(above, below, out=np.zeros(shape, np.float32), where=below > np.finfo(np.float32).tiny)
