"""Writing a checkpoint as a folder of safetensors that Transformers loads."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from doppler_engine.artifacts import quantization_config, views
from doppler_engine.artifacts.manifest import role_of
from doppler_engine.artifacts.rdrr.writing import write_file
from doppler_engine.artifacts.stored_checkpoint import INDEX, StoredCheckpoint
from doppler_engine.artifacts.tensor import FLOATS, RAW, STORAGE, FloatFormat, Tensor
from doppler_engine.errors import InputError, reading
from doppler_engine.models.family import text_settings

log = logging.getLogger(__name__)

_TORCH_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
# We never read these, and a multimodal model needs them.
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def refuse_foreign_settings(source: StoredCheckpoint) -> None:
    settings = text_settings(source.json("config.json"))
    if any((settings.get(key) or {}).get("rope_type") == "divisors" for key in ("rope_scaling", "rope_parameters")):
        raise InputError(
            f"{source.source} keeps its RoPE scaling as a divisor for each frequency, which Transformers cannot read; "
            "convert the original checkpoint instead"
        )


def refuse_foreign_tensors(source: StoredCheckpoint) -> None:
    if any(".k_b_proj." in name for name in source.tensors):
        raise InputError(
            f"{source.source} keeps kv_b_proj as two matrices, which Transformers cannot read; "
            "convert the original checkpoint instead"
        )


def usual_dtype(tensors: Mapping[str, Tensor]) -> FloatFormat:
    """That of the embedding, which is the model's own even where other matrices are quantised; else bf16."""
    formats = (tensor.format for name, tensor in tensors.items() if role_of(name) == "embedding")
    return cast(FloatFormat, next((format for format in formats if format in FLOATS), "bf16"))


def unquantized(tensors: Mapping[str, Tensor], dtype: FloatFormat, is_forced: bool) -> dict[str, Tensor]:
    """Unless the type is forced, tensors other than matrices keep theirs: models hold some in f32 on purpose."""
    log.info("matrices are written in %s", dtype)
    found = {}
    for name, tensor in tensors.items():
        if name.endswith("_blocks") and tensor.format not in RAW:
            name, tensor = name.removesuffix("_blocks"), _each_transposed(tensor)
        is_small = tensor.format in FLOATS and role_of(name) in ("norm", "router", "other")
        is_kept = tensor.format in RAW or not tensor.shape or (is_small and not is_forced)
        found[name] = tensor if is_kept else views.rounded(tensor, dtype)
    return found


def _each_transposed(stack: Tensor) -> Tensor:
    """Transformers stores gpt-oss's experts transposed once they are no longer NAME_blocks."""
    count, rows, columns = stack.shape
    return views.lazy(
        stack.name, (count, columns, rows), "f32", lambda start, stop: stack.widened(start, stop).swapaxes(1, 2)
    )


def settings_files(source: StoredCheckpoint, dtype: FloatFormat) -> dict[str, bytes]:
    def updated(settings: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in settings.items() if key not in quantization_config.KEYS}
        nested = {
            key: updated(value) for key, value in kept.items() if key.endswith("_config") and isinstance(value, dict)
        }
        return kept | nested | dict.fromkeys(kept.keys() & {"dtype", "torch_dtype"}, _TORCH_NAMES[dtype])

    files = {"config.json": _json(updated(source.json("config.json")) | {"dtype": _TORCH_NAMES[dtype]})}
    if source.manifest.kind == "safetensors" and "text_config" in source.json("config.json"):
        source.folder.fetch(_PROCESSOR_FILES)
        for name in filter(source.folder.has, _PROCESSOR_FILES):
            with reading(path := source.folder.file(name)):
                files[name] = path.read_bytes()
    return files


def write(
    folder: Path,
    tensors: Mapping[str, Tensor],
    files: Mapping[str, bytes],
    shard_bytes: int,
    progress: Callable[[int, int], None],
) -> int:
    """Returns the size of the weights. The safetensors package is not used, since it holds a whole file in memory."""
    sizes = {name: math.prod(each.shape) * STORAGE[each.format].itemsize for name, each in sorted(tensors.items())}
    total, done = sum(sizes.values()), 0

    def content(names: list[str]) -> Iterator[bytes | memoryview]:
        nonlocal done
        # The widest types come first, so that every tensor is aligned.
        names, start = sorted(names, key=lambda name: -STORAGE[tensors[name].format].itemsize), 0
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        for name in names:
            dtype, offsets = (
                tensors[name].format.upper().replace("E4M3", "F8_E4M3"),
                [start, start := start + sizes[name]],
            )
            header[name] = {"dtype": dtype, "shape": tensors[name].shape, "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        for tensor in (tensors[name] for name in names if sizes[name]):
            for rows in tensor.pieces() if tensor.shape else [(0, 1)]:
                yield (piece := np.ascontiguousarray(tensor.stored(*rows)).reshape(-1).view(np.uint8).data)
                progress(done := done + len(piece), total)

    shards = _shards(sizes, shard_bytes)
    for file, names in shards.items():
        write_file(folder, file, content(names))
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        write_file(folder, INDEX, [_json({"metadata": {"total_size": total}, "weight_map": places})])
    for name, data in files.items():
        write_file(folder, name, [data])
    return total


def _shards(sizes: Mapping[str, int], shard_bytes: int) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}


def _json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
