"""Parsing a GGUF header, and typed access to its metadata. The gguf package's reader is slow and trusts every count."""

import math
import mmap
import reprlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from doppler_engine.arrays import round_up
from doppler_engine.artifacts.manifest import FileSpan, TensorEntry
from doppler_engine.errors import InputError, reading

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_USUAL_ALIGNMENT = 32
_MAX_AXES = 4
_MAX_NESTING = 8
# Ten times the longest list of merges. A wrong count in a file of many gigabytes would otherwise be believed.
_MAX_COUNT = 5_000_000
T = TypeVar("T")


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]


class _DamageError(Exception):
    pass


def read_header(path: Path, file_name: str) -> Header:
    with reading(path):
        try:
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) != _MAGIC:
                    raise InputError(f"{path} is not a GGUF file: it does not begin with {_MAGIC.decode()}")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    return _parse(_Reader(data), path, file_name)
        except _DamageError as error:
            raise InputError(f"{path} is truncated or damaged ({error}); fetch it again") from error


def stated_architecture(start: bytes) -> str | None:
    """From the first bytes of a file, where converters put it."""
    key = b"general.architecture"
    _, found, rest = start.partition(_LENGTH.pack(len(key)) + key + struct.pack("<I", _STRING))
    length, text = int.from_bytes(rest[: _LENGTH.size], "little"), rest[_LENGTH.size :]
    return text[:length].decode(errors="replace") if found and 0 < length <= len(text) else None


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.size = len(data)
        self.position = len(_MAGIC)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self.size:
            raise _DamageError(f"its header goes on past its {self.size:,} bytes")
        return self._data[start : self.position]

    def scalar(self, code: str) -> Any:
        [value] = struct.unpack(f"<{code}", self.take(struct.calcsize(code)))
        # The shortest decimal with these bits is what config.json said: 1e-5, not 9.99999974e-6.
        return float(str(np.float32(value))) if code == "f" else value

    def count(self, what: str, least_bytes: int) -> int:
        count: int = self.scalar("Q")
        if count > _MAX_COUNT or count * least_bytes > self.size - self.position:
            raise _DamageError(f"its header claims {count:,} {what}")
        return count

    def string(self) -> str:
        [length] = _LENGTH.unpack(self.take(_LENGTH.size))
        if length > 16 * _MAX_COUNT:
            raise _DamageError(f"its header claims a text of {length:,} bytes")
        try:
            return self.take(length).decode()
        except UnicodeDecodeError as error:
            raise _DamageError(f"the text before byte {self.position:,} is not UTF-8") from error

    def value(self, key: str) -> Any:
        if (kind := self._kind(key)) == _ARRAY:
            return self._list(key, 1)
        return self.string() if kind == _STRING else self.scalar(_SCALARS[kind])

    def _kind(self, key: str) -> int:
        kind: int = self.scalar("I")
        if kind not in (_STRING, _ARRAY) and kind not in _SCALARS:
            raise _DamageError(f"{key} has the unknown type {kind}")
        return kind

    def _list(self, key: str, depth: int) -> list[Any]:
        if (kind := self._kind(key)) == _ARRAY:
            if depth == _MAX_NESTING:
                raise _DamageError(f"{key} has lists nested more than {_MAX_NESTING} deep")
            return [self._list(key, depth + 1) for _ in range(self.count(f"lists in {key}", 12))]
        size = _LENGTH.size if kind == _STRING else struct.calcsize(_SCALARS[kind])
        count = self.count(f"values in {key}", size)
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        return list(struct.unpack(f"<{count}{_SCALARS[kind]}", self.take(count * size)))


def _parse(reader: _Reader, path: Path, file_name: str) -> Header:
    if (version := reader.scalar("I")) not in _VERSIONS:
        found = "big-endian" if version >> 24 in _VERSIONS else f"of version {version}"
        raise InputError(f"{path} is GGUF {found}; supported: little-endian, versions 2 and 3")
    tensor_count, key_count = reader.count("tensors", 24), reader.count("metadata keys", 13)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := reader.string()) in metadata:
            raise _DamageError(f"it has the key {key!r} twice")
        metadata[key] = reader.value(key)
    described = [_tensor(reader, path) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
    # The specification asks for a multiple of 8, and llama.cpp for a power of two.
    if type(alignment) is not int or alignment < 1 or (alignment % 8 and alignment.bit_count() != 1):
        raise _DamageError("general.alignment is neither a multiple of 8 nor a power of two")
    tensors: dict[str, TensorEntry] = {}
    start = end = round_up(reader.position, alignment)
    for offset, size, name, dtype, shape in sorted(described):
        if name in tensors:
            raise _DamageError(f"it has the tensor {name!r} twice")
        # Tensors lie end to end, so a wrong shape or type shows in the offset of the next.
        if start + offset != round_up(end, alignment):
            raise _DamageError(f"the offset of {name} contradicts the shapes before it")
        if (end := start + offset + size) > reader.size:
            raise _DamageError(f"{name} ends at byte {end:,} of {reader.size:,}")
        tensors[name] = TensorEntry(dtype, shape, "row", (FileSpan(file_name, start + offset, size),))
    return Header(metadata, tensors)


def _tensor(reader: _Reader, path: Path) -> tuple[int, int, str, str, tuple[int, ...]]:
    import gguf  # slow to import, and other formats do not need it

    name, axes = reader.string(), reader.scalar("I")
    if not 1 <= axes <= _MAX_AXES:
        raise _DamageError(f"{name!r} has {axes:,} axes")
    shape = tuple(reader.scalar("Q") for _ in range(axes))[::-1]
    number, offset = reader.scalar("I"), reader.scalar("Q")
    if number not in gguf.GGML_QUANT_SIZES:
        raise InputError(f"{path}: {name} has the type {number}, which the gguf package does not know")
    dtype, (values, size) = gguf.GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
    if shape[-1] % values or 0 in shape:
        raise _DamageError(f"{name} has the shape {list(shape)}, which {dtype} cannot fill")
    return offset, math.prod(shape) // values * size, name, dtype, shape


class Metadata:
    """Typed access to the keys under a prefix. It tracks unread keys, so that unknown settings are noticed."""

    def __init__(self, values: dict[str, Any], origin: object, prefix: str) -> None:
        self._values = values
        self._prefix = prefix
        self.origin = origin
        self.unread = {key for key in values if key.startswith(prefix)}

    def below(self, prefix: str) -> "Metadata":
        return Metadata(self._values, self.origin, f"{self._prefix}{prefix}.")

    def raw(self, key: str) -> Any:
        self.unread.discard(self._prefix + key)
        return self._values.get(self._prefix + key)

    def optional(self, key: str, kind: type[T]) -> T | None:
        return None if self.raw(key) is None else self.required(key, kind)

    def required(self, key: str, kind: type[T]) -> T:
        if type(value := self.raw(key)) is not kind:
            raise self.fault(key, f"of type {kind.__name__}")
        return value

    def count(self, key: str) -> int:
        if (value := self.required(key, int)) < 1:
            raise self.fault(key, "positive")
        return value

    def optional_count(self, key: str) -> int | None:
        return None if self.raw(key) is None else self.count(key)

    def items(self, key: str, kind: type[T], length: int | None) -> list[T]:
        values = self.raw(key)
        # The items of a GGUF list all have one type.
        if (
            not isinstance(values, list)
            or length not in (None, len(values))
            or (values and type(values[0]) is not kind)
        ):
            raise self.fault(key, f"a list of {length or 'values'} of type {kind.__name__}")
        return values

    def fault(self, key: str, wanted: str) -> InputError:
        value = self.raw(key)
        problem = "is missing" if value is None else f"must be {wanted}, not {reprlib.repr(value)}"
        return InputError(f"{self.origin}: {self._prefix}{key} {problem}")
