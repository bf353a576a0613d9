"""Holding files to the sizes and digests that are stated for them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.folder import Folder
from doppler_engine.artifacts.manifest import ListedFile
from doppler_engine.errors import InputError

ALGORITHM_NAMES = {"sha256": "SHA-256", "blake3": "non-standard BLAKE3"}


class Finding(NamedTuple):
    """`digest` is that of the file as it is, if it can be read."""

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
