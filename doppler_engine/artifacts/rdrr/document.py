"""Reading manifest.json, whether it describes RDRR shards or files in place."""

import hashlib
import io
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doppler_engine.arrays import ceil_div
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.manifest import (
    Algorithm,
    FileSpan,
    Layout,
    ListedFile,
    Manifest,
    TensorEntry,
    inside_name,
)
from doppler_engine.artifacts.rdrr.blake import hex_digest
from doppler_engine.artifacts.tensor import BLOCKS
from doppler_engine.config.schema import refuse_invalid
from doppler_engine.errors import InputError
from doppler_engine.textfile import read_json_object

MANIFEST = "manifest.json"
VERSION = 1
SEAL = "manifestSha256"
_MALFORMED = "is damaged or of another version"
Json = dict[str, Any]


@dataclass(frozen=True)
class Document:
    """A parsed manifest.json. `faults` reports any of its own digests that do not match its content."""

    content: Json
    manifest: Manifest
    faults: list[str]

    @property
    def is_sealed(self) -> bool:
        """Whether we wrote it, in which case it has a digest of itself and lists every file."""
        return SEAL in self.content.get("metadata", {})


class _ContradictionError(Exception):
    pass


def read_document(folder: Folder) -> Document | None:
    if not folder.has(MANIFEST):
        return None
    content = read_json_object(path := folder.file(MANIFEST))
    if not {"shards", "hashAlgorithm", "weightsRef"} & content.keys():
        return None  # the name is a common one
    if content.get("weightsRef"):
        raise InputError(f"{path} only refers to the weights of another artifact; give that one as the source")
    refuse_invalid(content, "manifest.json", f"{path} {_MALFORMED}: ")
    try:
        manifest = _manifest(content, folder, path)
    except _ContradictionError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return Document(content, manifest, _inner_faults(content, path))


def seal_of(content: Json) -> str:
    unsealed = content | {"metadata": {key: value for key, value in content["metadata"].items() if key != SEAL}}
    return hashlib.sha256(json.dumps(unsealed, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def layout_hash(name: str, group: Json, tensors: Json, algorithm: Algorithm) -> str:
    """A direct source's group hash, which covers where the tensors lie and not what they hold."""
    fields = ("shard", "offset", "size", "dtype", "shape", "layout")
    described = {
        "groupId": name,
        **{key: group.get(key) for key in ("type", "version", "layerIndex", "expertIndex")},
        "tensors": [
            {"name": tensor, **{key: tensors.get(tensor, {}).get(key) for key in fields}} for tensor in group["tensors"]
        ],
    }
    data = json.dumps(described, separators=(",", ":"), ensure_ascii=False).encode()
    return hex_digest(io.BytesIO(data), algorithm)


def _inner_faults(content: Json, path: Path) -> list[str]:
    metadata, stated = content.get("metadata", {}), []
    if SEAL in metadata:
        stated.append(("it", metadata[SEAL], seal_of(content)))
    if "sourceRuntime" in metadata:
        for name, group in (content.get("groups") or {}).items():
            found = layout_hash(name, group, content.get("tensors", {}), content["hashAlgorithm"])
            stated.append((f"its group {name}", group["hash"], found))
    return [
        f"{path} is damaged or was changed; expected {what} to have the digest {expected}, found {found}"
        for what, expected, found in stated
        if expected != found
    ]


def _manifest(content: Json, folder: Folder, path: Path) -> Manifest:
    metadata = content.get("metadata", {})
    direct = metadata.get("sourceRuntime")
    weights = [_listed(file, path) for file in direct["sourceFiles"]] if direct else _shards(content, path)
    auxiliary = [_listed(file, path) for file in (direct or metadata).get("auxiliaryFiles", ())]
    tensors = content.get("tensors")
    undigested = [] if direct else list(tokenizer_files(content).values())
    if table := content.get("tensorsFile"):
        folder.fetch([inside_name(table, path)])
        folder.refuse_link_out(table)
        tensors = read_json_object(folder.file(table))
        refuse_invalid(tensors, "manifest_tensors.json", f"{folder.path / table} {_MALFORMED}: ")
        undigested.append(table)
    listed = {file.name for file in auxiliary}
    auxiliary += [
        ListedFile(inside_name(name, path), None, "sha256", None) for name in undigested if name not in listed
    ]
    if len({file.name for file in (*weights, *auxiliary)}) < len(weights) + len(auxiliary):
        raise _ContradictionError("a file is listed twice")
    if not tensors:
        raise _ContradictionError("it lists no tensors")
    layout = (content.get("quantizationInfo") or {}).get("layout")
    entries = {name: _entry(name, stated, weights, layout) for name, stated in tensors.items()}
    return Manifest(direct["sourceKind"] if direct else "rdrr", tuple(weights), tuple(auxiliary), entries)


def tokenizer_files(content: Json) -> dict[str, str]:
    """The artifact's tokenizer files, by their usual names."""
    stated = content.get("tokenizer") or {}
    keys = {"tokenizer.json": "file", "tokenizer.model": "sentencepieceModel"}
    return {usual: stated[key] for usual, key in keys.items() if stated.get(key)}


def _listed(file: Json, path: Path) -> ListedFile:
    return ListedFile(inside_name(file["path"], path), int(file["size"]), file["hashAlgorithm"], file["hash"])


def _shards(content: Json, path: Path) -> list[ListedFile]:
    algorithm, shards, total = content["hashAlgorithm"], [], 0
    for index, shard in enumerate(content["shards"]):
        name = shard.get("filename") or shard.get("fileName")
        digest = (shard.get("blake3") if algorithm == "blake3" else None) or shard.get("hash")
        if not name or not digest:
            raise _ContradictionError(f"shard {index} needs a filename and a hash")
        if (shard.get("index", index), shard.get("offset", total)) != (index, total):
            raise _ContradictionError(f"the index or offset of {name} contradicts the shards before it")
        shards.append(ListedFile(inside_name(name, path), int(shard["size"]), algorithm, digest))
        total += shard["size"]
    if total != content["totalSize"]:
        raise _ContradictionError(f"its shards have {total:,} bytes, but totalSize is {content['totalSize']:,}")
    return shards


def _entry(name: str, stated: Json, files: list[ListedFile], usual_layout: Layout | None) -> TensorEntry:
    spans = []
    for span in stated.get("spans") or [stated]:
        index = span.get("shardIndex", span.get("shard"))
        if index is None or "offset" not in span or index >= len(files):
            raise _ContradictionError(f"{name} needs an offset, and one of the {len(files)} shards")
        file = files[int(index)]
        if span["offset"] + span["size"] > (file.size or 0):
            raise _ContradictionError(f"{name} reaches past the end of {file.name}")
        spans.append(FileSpan(file.name, int(span["offset"]), int(span["size"])))
    dtype, shape = stated["dtype"].upper().replace("Q4_K_M", "Q4_K"), tuple(map(int, stated["shape"]))
    layout: Layout = "col" if stated.get("layout") == "col" and len(shape) == 2 else "row"
    if dtype == "Q4_K":
        layout = _q4_k_layout(name, stated, shape, usual_layout)
    if (entry := TensorEntry(dtype, shape, layout, tuple(spans))).size != stated["size"]:
        raise _ContradictionError(f"the spans of {name} have {entry.size:,} bytes, but its size is {stated['size']:,}")
    if not shape and dtype not in ("F32", "F16", "BF16", "U8"):
        raise _ContradictionError(f"{name} is a single value, which cannot be stored as {dtype}")
    return entry


def _q4_k_layout(name: str, stated: Json, shape: tuple[int, ...], usual: Layout | None) -> Layout:
    layout: Layout | None = stated.get("layout") or usual
    if len(shape) == 2 and layout is None:
        raise _ContradictionError(f"{name} is Q4_K, and neither it nor quantizationInfo has a layout")
    if len(shape) == 2 and layout == "col":
        return layout
    # Only the size tells whether each row was padded.
    block = BLOCKS["q4_k"]
    return "flat" if stated["size"] == ceil_div(math.prod(shape), block.values) * block.size else "row"
