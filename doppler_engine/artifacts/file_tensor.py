"""From a manifest's entry to a tensor that reads its files through short-lived memory maps."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import ceil_div
from doppler_engine.artifacts.manifest import FileSpan, TensorEntry
from doppler_engine.artifacts.tensor import (
    BLOCKS,
    STORAGE,
    BlockFormat,
    Format,
    Tensor,
    block_of,
    decode_blocks,
    stored_shape,
)
from doppler_engine.artifacts.views import transposed
from doppler_engine.errors import InputError


@dataclass(frozen=True, eq=False)
class _FileTensor(Tensor):
    """Read through short-lived memory maps, in the format that the files have."""

    folder: Path
    spans: tuple[FileSpan, ...]

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        parts = []
        for file, offset, size in self.spans:
            if (first := max(start, 0)) < (last := min(stop, size)):
                # A map of its own leaves the process's memory when the caller drops the piece.
                parts.append(np.asarray(np.memmap(self.folder / file, np.uint8, "r", offset + first, last - first)))
            start, stop = start - size, stop - size
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        data = self._bytes(start * self.row_bytes, stop * self.row_bytes).view(STORAGE[self.format])
        return data.reshape(stop - start, *stored_shape(self.format, self.shape)[1:])


@dataclass(frozen=True, eq=False)
class _Decoded(_FileTensor):
    """Blocks that no backend can keep. They are padded after every `run` values."""

    dtype: str
    block: BlockFormat
    run: int

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        each = math.prod(self.shape[1:])
        first, last = start * each // self.run, ceil_div(stop * each, self.run)
        run_bytes = ceil_div(self.run, self.block.values) * self.block.size
        runs = decode_blocks(self._bytes(first * run_bytes, last * run_bytes).reshape(-1, run_bytes), self.dtype)
        values = runs[:, : self.run].ravel()[start * each - first * self.run :]
        return values[: (stop - start) * each].reshape(stop - start, *self.shape[1:])


def open_tensor(name: str, entry: TensorEntry, folder: Path) -> Tensor:
    """The caller has checked that the spans lie within their files."""
    where = f"{folder / entry.spans[0].file}: {name}"
    format = cast(Format, entry.dtype.lower())
    is_plain = format in STORAGE and format not in BLOCKS
    block = block_of(format) if format in STORAGE else _foreign_block(entry.dtype, where)
    by_columns = entry.layout == "col" and not is_plain
    shape = entry.shape[::-1] if by_columns else entry.shape
    count = math.prod(shape)
    run = max(1, count if is_plain or entry.layout == "flat" else shape[-1])
    if entry.size != (size := count // run * ceil_div(run, block.values) * block.size):
        raise InputError(
            f"{where} has {entry.size:,} bytes, but {entry.dtype} in the shape {list(entry.shape)} takes {size:,}"
        )
    tensor: Tensor
    if is_plain or (format in BLOCKS and len(shape) > 1 and (run == shape[-1] or shape[-1] % block.values == 0)):
        tensor = _FileTensor(name, shape, format, folder, entry.spans)
    else:
        tensor = _Decoded(name, shape, "f32", folder, entry.spans, entry.dtype, block, run)
    return transposed(tensor) if by_columns else tensor


def _foreign_block(dtype: str, where: str) -> BlockFormat:
    import gguf  # slow to import, and most checkpoints do not need it

    try:
        block = BlockFormat(*gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]])
        decode_blocks(np.zeros((1, block.size), np.uint8), dtype)
    except (KeyError, NotImplementedError) as error:
        raise InputError(f"{where} is stored as {dtype}, which the gguf package cannot decode") from error
    return block
