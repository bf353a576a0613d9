"""SHA-256 of files."""

import hashlib
from pathlib import Path

from doppler_engine.errors import InputError

FileStamp = tuple[int, ...]


def stamp(path: Path) -> FileStamp:
    """Changes whenever the file does. Empty if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


class Digests:
    """Hashes each file once for as long as it stays as it is: a sweep's jobs read the same gigabytes."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[FileStamp, str]] = {}

    def of(self, path: Path) -> str:
        now = stamp(path)
        if path not in self._known or self._known[path][0] != now:
            self._known[path] = now, file_sha256(path)
        return self._known[path][1]
