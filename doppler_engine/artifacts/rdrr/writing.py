"""Writing shards, and the parts of manifest.json that describe files and tensors."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path

from doppler_engine.artifacts.manifest import FileSpan, Kind, ListedFile, Manifest, TensorEntry, group_of, role_of
from doppler_engine.artifacts.rdrr.document import SEAL, VERSION, Json, layout_hash, seal_of
from doppler_engine.artifacts.tensor import BLOCKS

_FILE_KINDS = {
    "config.json": "config",
    "model.safetensors.index.json": "safetensors_index",
    "tokenizer.json": "tokenizer_json",
    "tokenizer_config.json": "tokenizer_config",
    "tokenizer.model": "tokenizer_model",
}


def spans_of(start: int, size: int, shard_bytes: int) -> tuple[FileSpan, ...]:
    """The shard spans of a byte range, when all tensors are concatenated and cut into shards."""
    spans = []
    while size:
        index, offset = divmod(start, shard_bytes)
        spans.append(FileSpan(f"shard_{index:05}.bin", offset, taken := min(size, shard_bytes - offset)))
        start, size = start + taken, size - taken
    return tuple(spans)


def write_shards(folder: Path, pieces: Iterable[memoryview], shard_bytes: int) -> tuple[ListedFile, ...]:
    def cut() -> Iterator[tuple[str, memoryview]]:
        start = 0
        for piece in pieces:
            for span in spans_of(start, len(piece), shard_bytes):
                yield span.file, piece[: span.size]
                piece, start = piece[span.size :], start + span.size

    return tuple(write_file(folder, name, (part for _, part in parts)) for name, parts in groupby(cut(), itemgetter(0)))


def write_file(folder: Path, name: str, parts: Iterable[bytes | memoryview]) -> ListedFile:
    digest = hashlib.sha256()
    with (folder / name).open("xb") as file:
        for part in parts:
            file.write(part)
            digest.update(part)
        file.flush()
        os.fsync(file.fileno())
        return ListedFile(name, file.tell(), "sha256", digest.hexdigest())


def document_text(manifest: Manifest, model: Json) -> str:
    """The text of manifest.json, with no timestamp. `model` has the fields that describe the architecture."""
    is_direct = manifest.kind != "rdrr"
    indices = {file.name: index for index, file in enumerate(manifest.weights)}
    names = [f"source_{index:05}.bin" if is_direct else name for name, index in indices.items()]
    offsets = list(accumulate((file.size or 0 for file in manifest.weights), initial=0))
    tensors = {name: _tensor(name, entry, indices, manifest.kind) for name, entry in manifest.tensors.items()}
    auxiliary = [_file(file) | {"kind": _FILE_KINDS.get(file.name, "unknown")} for file in manifest.auxiliary]
    content = {
        "version": VERSION,
        **model,
        **_quantization(tensors),
        "hashAlgorithm": "sha256",
        "totalSize": offsets[-1],
        "shards": [
            {"index": index, "filename": name, "size": file.size, "hash": file.digest, "offset": offsets[index]}
            for index, (name, file) in enumerate(zip(names, manifest.weights, strict=True))
        ],
        "tensors": tensors,
        "metadata": {"source": "doppler-engine", "hasTokenizer": model["tokenizer"] is not None},
    }
    if is_direct:
        content["groups"] = _groups(tensors)
        content["metadata"]["sourceRuntime"] = _source_runtime(manifest, names, auxiliary)
    else:
        content["metadata"]["auxiliaryFiles"] = auxiliary
    content["metadata"][SEAL] = seal_of(content)
    return json.dumps(content, indent=2) + "\n"


def _file(file: ListedFile) -> Json:
    return {"path": file.name, "size": file.size, "hash": file.digest, "hashAlgorithm": file.algorithm}


def _tensor(name: str, entry: TensorEntry, indices: Mapping[str, int], kind: Kind) -> Json:
    spans = [{"shardIndex": indices[file], "offset": offset, "size": size} for file, offset, size in entry.spans]
    place = {"spans": spans} if len(spans) > 1 else {"shard": spans[0]["shardIndex"], "offset": spans[0]["offset"]}
    has_layout = len(entry.shape) == 2 and entry.dtype.lower() in BLOCKS
    return place | {
        "size": entry.size,
        # GGUF's tensors keep its order of axes.
        "shape": list(entry.shape[::-1] if kind == "gguf" else entry.shape),
        "dtype": "Q4_K_M" if entry.dtype == "Q4_K" else entry.dtype,
        "role": role_of(name),
        "group": group_of(name),
        **({"layout": entry.layout} if has_layout else {}),
    }


def _quantization(tensors: Json) -> Json:
    def commonest(*roles: str) -> str | None:
        sizes: Counter[str] = Counter()
        for tensor in tensors.values():
            sizes[tensor["dtype"]] += tensor["size"] * (tensor["role"] in roles)
        return next((dtype for dtype, _ in (+sizes).most_common(1)), None)

    dtypes = {
        "weights": commonest("matmul", "expert"),
        "embeddings": commonest("embedding"),
        "lmHead": commonest("lm_head"),
    }
    tags = {key: dtype.replace("Q4_K_M", "Q4K").lower() for key, dtype in dtypes.items() if dtype}
    info = tags | {"compute": "f32", "layout": "row", "variantTag": "-".join(tags.values())}
    return {"quantization": dtypes["weights"], "quantizationInfo": info}


def _groups(tensors: Json) -> Json:
    members: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        members.setdefault(tensor["group"], []).append(name)
    groups = {}
    for name, names in members.items():
        numbers = [int(part) for part in name.split(".") if part.isdecimal()]
        group = {
            "type": name if name in ("embed", "head") else "expert" if len(numbers) == 2 else "layer",
            "version": "1.0.0",
            "shards": sorted({tensors[member]["shard"] for member in names}),
            "tensors": names,
            **dict(zip(("layerIndex", "expertIndex"), numbers, strict=False)),
        }
        groups[name] = group | {"hash": layout_hash(name, group, tensors, "sha256")}
    return groups


def _source_runtime(manifest: Manifest, names: list[str], auxiliary: list[Json]) -> Json:
    paths = {file["kind"]: file["path"] for file in auxiliary}
    return {
        "mode": "direct-source",
        "schema": "direct-source/v1",
        "schemaVersion": 1,
        "sourceKind": manifest.kind,
        "hashAlgorithm": "sha256",
        "pathSemantics": "artifact-relative",
        "sourceFileCount": len(names),
        "auxiliaryFileCount": len(auxiliary),
        "sourceFiles": [
            {"index": index, "filename": names[index], **_file(file)} for index, file in enumerate(manifest.weights)
        ],
        "auxiliaryFiles": auxiliary,
        "tokenizer": {f"{part}Path": paths.get(f"tokenizer_{part}") for part in ("json", "config", "model")},
        "invariants": {"cacheKeying": "path:size:hash"},
    }
