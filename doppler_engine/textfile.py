"""The one way in which users' text files are read."""

import codecs
import glob
import gzip
import io
import json
import os
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from doppler_engine.errors import InputError, reading
from doppler_engine.limits import MAX_FILE_BYTES, MAX_LINE_CHARACTERS

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PIECE_CHARACTERS = 1 << 20


@contextmanager
def _opened(path: Path, *, unzips: bool = False) -> Iterator[TextIO]:
    """A UTF-8 file, or any Unicode file with a byte-order mark. Line ends become LF."""
    with reading(path):
        try:
            # A file is read more than once, and a pipe would be empty the second time.
            if path.exists() and not path.is_file() and not path.is_dir():
                raise InputError(f"cannot read {path}: it is a pipe or a device; save the text as a file")
            with gzip.open(path) if unzips and path.suffix.lower() == ".gz" else path.open("rb") as raw:
                head = raw.peek(4)
                encoding = next(
                    (name for mark, name in _ENCODING_BY_MARK.items() if head.startswith(mark)), "utf-8-sig"
                )
                with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
                    yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path}: this is not a whole gzip file ({error})") from error
        except UnicodeError as error:
            raise InputError(f"{path}: damaged text ({error}); save the file as UTF-8") from error


def _is_text(text: str) -> bool:
    return "\0" not in text and is_unicode(text)


def read_lines(path: Path) -> Iterator[str]:
    """Of a file that may be gzipped."""
    with _opened(path, unzips=True) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), start=1):
            if not _is_text(line):
                raise InputError(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8")
            if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                raise InputError(f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters")
            yield line


def read_pieces(path: Path) -> Iterator[str]:
    """The text of a file that may be gzipped, or have very long lines."""
    with _opened(path, unzips=True) as file:
        yield from _pieces(path, file)


def _pieces(path: Path, file: TextIO) -> Iterator[str]:
    """Piece by piece, so that a large binary file is refused at once."""
    while piece := file.read(_PIECE_CHARACTERS):
        if not _is_text(piece):
            deque(read_lines(path), maxlen=0)  # which names the line
            raise InputError(f"{path}: this is not UTF-8 text; save the file as UTF-8")
        yield piece


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    with _opened(path) as file:
        if path.stat().st_size > most_bytes:
            raise InputError(f"{path} is larger than {most_bytes:,} bytes, the limit for a file of its kind")
        return "".join(_pieces(path, file))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: its JSON is nested too deeply, or has a number that is too long") from error
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object")
    return value


def is_unicode(text: str) -> bool:
    """False for text with a lone surrogate, which is how Python holds bytes that it could not decode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def matching_paths(pattern: str) -> list[Path]:
    """What exists at a path in which a * stands for any part of a name, in order."""
    if os.path.exists(pattern):  # noqa: PTH110 (it never raises)
        return [Path(pattern)]
    return sorted(map(Path, glob.glob("*".join(map(glob.escape, pattern.split("*"))))))  # noqa: PTH207 (it is absolute)


def as_path(given: object) -> str:
    """A path that a caller gave."""
    if not isinstance(given, str | os.PathLike) or not isinstance(path := os.fspath(given), str) or "\0" in path:
        raise InputError(f"expected a path, not {given!r:.60}")
    return path


def home_path(given: object) -> Path:
    return Path(os.path.expanduser(as_path(given)))  # noqa: PTH111 (it never raises)
