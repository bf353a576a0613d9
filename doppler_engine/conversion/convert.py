"""`doppler convert`: any checkpoint as RDRR or safetensors, with adapters merged, written a few rows at a time."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np

from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.manifest import Manifest, TensorEntry
from doppler_engine.artifacts.quantize import Quantizer
from doppler_engine.artifacts.rdrr.document import MANIFEST, Json
from doppler_engine.artifacts.rdrr.writing import document_text, spans_of, write_file, write_shards
from doppler_engine.artifacts.sources import locate, open_stored
from doppler_engine.artifacts.stored_checkpoint import OLDER_TOKENIZER_FILES, SETTINGS_FILES, TOKENIZER_FILES
from doppler_engine.artifacts.tensor import BLOCKS, FloatFormat, Tensor
from doppler_engine.artifacts.views import rounded, split_orders, untransposed
from doppler_engine.bundled import CONF
from doppler_engine.config.sections import AdapterConfig, ModelConfig
from doppler_engine.config.yaml_io import read_yaml
from doppler_engine.conversion import safetensors
from doppler_engine.conversion.description import checked_model, describe_model
from doppler_engine.conversion.merge import Merged, merged
from doppler_engine.errors import InputError, reading, refuse
from doppler_engine.loading.adapters import AdapterSet
from doppler_engine.loading.tokenizer import given_files, load_chat_template, load_tokenizer
from doppler_engine.storage import writing

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]

_MAX_SHARDS = 100_000
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")


def convert(
    model: ModelConfig,
    destination: Path,
    shard_bytes: int | None,
    progress: Progress,
    adapters: Sequence[AdapterConfig] = (),
    format: Literal["rdrr", "safetensors"] = "rdrr",
    dtype: FloatFormat | None = None,
) -> int:
    """Returns the size of the weights. `shard_bytes` None takes it from conf/convert.yaml."""
    destination = Path(os.path.realpath(destination))  # resolve() raises on a loop of links
    if os.path.lexists(destination) and not (destination.is_dir() and not any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder; nothing is ever overwritten")
    if format == "safetensors" and model.quantize:
        raise refuse("model.quantize", "safetensors are written unquantised; use null, or --format rdrr")
    if format == "rdrr" and dtype:
        raise InputError(
            "--dtype is for --format safetensors; RDRR keeps each tensor's format, or takes model.quantize"
        )
    if shard_bytes is None:
        shard_bytes = int(read_yaml(CONF / "convert.yaml")["shard_bytes"][format])
    if shard_bytes < 1:
        raise InputError(f"a shard cannot hold {shard_bytes} bytes; raise --shard-bytes")
    source = open_stored(*locate(model), Digests(afresh=False) if model.verify else None)
    load_tokenizer(model, source)
    if model.chat_template and (template := load_chat_template(model, source)):
        template.refuse_bad_syntax(model.chat_template)
    small_files = _small_files(model, source)
    if format == "safetensors":
        safetensors.refuse_foreign_settings(source)
    opened = AdapterSet.of((open_adapter(use.source), use.scale) for use in adapters)
    graph, names = checked_model(model, source)
    if format == "safetensors":
        safetensors.refuse_foreign_tensors(source)
        common = dtype or safetensors.usual_dtype(source.tensors)
        tensors = safetensors.unquantized(merged(source.tensors, opened, graph, model, source), common, bool(dtype))
        files = small_files | safetensors.settings_files(source, common)
        with _draft_of(destination) as draft:
            return safetensors.write(draft, tensors, files, shard_bytes, progress)
    if left_out := len(source.tensors) - len(names):
        log.info("%d tensors that text does not need are left out", left_out)
    tensors = merged({name: source.tensors[name] for name in names}, opened, graph, model, source)
    if model.quantize:
        quantizer = Quantizer(source, model.quantize)
        tensors = {name: quantizer(tensor, name) for name, tensor in tensors.items()}
    usual = safetensors.usual_dtype(source.tensors)
    tensors |= {name: rounded(each, usual) for name, each in tensors.items() if isinstance(each, Merged)}
    described = describe_model(model, source, small_files)
    with _draft_of(destination) as draft:
        return _write_rdrr(draft, split_orders(tensors), small_files, described, shard_bytes, progress)


@contextmanager
def _draft_of(destination: Path) -> Iterator[Path]:
    """A hidden folder, which becomes the destination once it is whole."""
    draft = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.partial")
    with writing(destination):
        try:
            draft.mkdir(parents=True)
            yield draft
            if os.name == "nt" and destination.exists():  # Windows renames nothing onto a folder
                destination.rmdir()
            draft.rename(destination)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _write_rdrr(
    folder: Path,
    tensors: dict[str, Tensor],
    files: dict[str, bytes],
    described: Json,
    shard_bytes: int,
    progress: Progress,
) -> int:
    # A transposed matrix keeps its blocks by being stored column by column.
    written = {
        name: inner if (inner := untransposed(tensor)) and inner.format in BLOCKS else tensor
        for name, tensor in tensors.items()
    }
    sizes = {name: tensor.shape[0] * tensor.row_bytes for name, tensor in written.items()}
    if (total := sum(sizes.values())) > shard_bytes * _MAX_SHARDS:
        raise InputError(
            f"{total:,} bytes do not fit in {_MAX_SHARDS:,} shards of {shard_bytes:,}; raise --shard-bytes"
        )
    entries, start = {}, 0
    for name, tensor in written.items():
        spans, start = spans_of(start, sizes[name], shard_bytes), start + sizes[name]
        entries[name] = TensorEntry(
            tensor.format.upper(), tensors[name].shape, "row" if tensor is tensors[name] else "col", spans
        )
    shards = write_shards(folder, _pieces(written, total, progress), shard_bytes)
    auxiliary = tuple(write_file(folder, name, [data]) for name, data in sorted(files.items()))
    write_file(folder, MANIFEST, [document_text(Manifest("rdrr", shards, auxiliary, entries), described).encode()])
    return total


def _pieces(tensors: Mapping[str, Tensor], total: int, progress: Progress) -> Iterator[memoryview]:
    done = 0
    for tensor in tensors.values():
        for rows in tensor.pieces():
            yield (piece := np.ascontiguousarray(tensor.stored(*rows)).reshape(-1).view(np.uint8).data)
            progress(done := done + len(piece), total)


def _small_files(model: ModelConfig, source: Checkpoint) -> dict[str, bytes]:
    """The config and tokenizer files: copied if the source has them, and generated if it embeds them, as GGUF does."""
    files, given = {}, given_files(model)
    for name in (*SETTINGS_FILES, *TOKENIZER_FILES, *OLDER_TOKENIZER_FILES):
        if model.tokenizer and name in _VOCABULARIES and name not in given:
            continue
        if path := given.get(name) or source.file(name):
            with reading(path):
                files[name] = path.read_bytes()
        elif text := source.text(name) or ((content := source.json(name)) and json.dumps(content, indent=2)):
            files[name] = text.encode()
    return files
