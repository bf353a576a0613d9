"""Hashing files, caching the digests until a file changes, and verifying files against a manifest."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.manifest import Algorithm, ListedFile
from doppler_engine.artifacts.rdrr.blake import hex_digest
from doppler_engine.config.schema import find_faults
from doppler_engine.errors import InputError, reading
from doppler_engine.storage import cache_folder
from doppler_engine.textfile import read_json_object

FileStamp = tuple[int, ...]

_NOTE_VERSION = 1
# A smaller file is hashed about as fast as a note is read.
_NOTED_BYTES = 1 << 22
# File times are coarse. A file that changed less than this long ago could change again and keep its stamp.
_SETTLED_SECONDS = 2
ALGORITHM_NAMES = {"sha256": "SHA-256", "blake3": "non-standard BLAKE3"}


def stamp(path: Path) -> FileStamp:
    """A file's inode, size and times, which change whenever it does. Empty if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_sha256(path: Path) -> str:
    return file_digest(path, "sha256")


def file_digest(path: Path, algorithm: Algorithm) -> str:
    with reading(path), path.open("rb") as file:
        return hex_digest(file, algorithm)


class Digests:
    """A cache of digests, which later processes share through notes on disk. `afresh` ignores those notes."""

    def __init__(self, *, afresh: bool) -> None:
        self._afresh = afresh
        self._known: dict[tuple[Path, Algorithm], tuple[FileStamp, str]] = {}

    def of(self, path: Path, algorithm: Algorithm = "sha256") -> str:
        key, now = (path, algorithm), stamp(path)
        if key not in self._known or self._known[key][0] != now:
            self._known[key] = now, self._recall_or_hash(path, algorithm, now)
        return self._known[key][1]

    def _recall_or_hash(self, path: Path, algorithm: Algorithm, now: FileStamp) -> str:
        if not now or (status := path.stat()).st_size < _NOTED_BYTES:
            return file_digest(path, algorithm)
        note = _note_path(path, algorithm)
        if not self._afresh and (digest := _recall(note, now)):
            return digest
        is_settled = time.time() - max(status.st_mtime, status.st_ctime) > _SETTLED_SECONDS
        digest = file_digest(path, algorithm)
        if is_settled and stamp(path) == now:
            with suppress(OSError):  # without a cache, the next process only has to hash again
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(json.dumps({"format_version": _NOTE_VERSION, "stamp": now, "digest": digest}))
        return digest


def _note_path(path: Path, algorithm: Algorithm) -> Path:
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    return cache_folder("digests") / f"{name}.{algorithm}.json"


def _recall(note: Path, now: FileStamp) -> str | None:
    try:
        content = read_json_object(note)
    except InputError:
        return None
    return None if find_faults(content, "digest_note.json") or tuple(content["stamp"]) != now else content["digest"]


class Finding(NamedTuple):
    """The result of verifying one file. `digest` is the actual one, or None if the file cannot be read."""

    file: ListedFile
    digest: str | None
    fault: str | None


def size_fault(folder: Folder, file: ListedFile) -> str | None:
    path = folder.file(file.name)
    if file.size in (None, size := path.stat().st_size):
        return None
    return f"{path} is truncated or damaged: it has {size:,} bytes, and its manifest says {file.size:,}"


def examine(folder: Folder, files: Sequence[ListedFile], digests: Digests) -> list[Finding]:
    def finding(file: ListedFile) -> Finding:
        try:
            path = folder.file(file.name)
            fault, digest = size_fault(folder, file), digests.of(path, file.algorithm)
        except InputError as error:
            return Finding(file, None, str(error))
        if file.digest not in (None, digest):
            cause = fault or f"{path} is damaged or was changed"
            fault = f"{cause}; expected {ALGORITHM_NAMES[file.algorithm]} {file.digest}, found {digest}"
        return Finding(file, digest, fault)

    pool = ThreadPoolExecutor()
    try:
        return list(pool.map(finding, files))
    finally:
        pool.shutdown(cancel_futures=True)
