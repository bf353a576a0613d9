"""What every stored source comes down to: its files, the digests stated for them, and where each tensor lies."""

from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from doppler_engine.errors import InputError

Kind = Literal["safetensors", "gguf", "rdrr"]
Algorithm = Literal["sha256", "blake3"]
# Blocks run along each row, along each column, or through all the values without a break.
Layout = Literal["row", "col", "flat"]


class ListedFile(NamedTuple):
    """A size or digest that nothing states is None."""

    name: str
    size: int | None
    algorithm: Algorithm
    digest: str | None


class FileSpan(NamedTuple):
    file: str
    offset: int
    size: int


class TensorEntry(NamedTuple):
    """`dtype` is GGML's name for it, and `shape` has the outermost axis first."""

    dtype: str
    shape: tuple[int, ...]
    layout: Layout
    spans: tuple[FileSpan, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    weights: tuple[ListedFile, ...]
    auxiliary: tuple[ListedFile, ...]
    tensors: dict[str, TensorEntry]

    @property
    def files(self) -> tuple[ListedFile, ...]:
        return *self.weights, *self.auxiliary


def inside_name(name: str, named_by: object) -> str:
    """`name`, if on every system it is that of a file below the folder."""
    if PureWindowsPath(name).drive or {"\\", "\0"} & set(name) or {"", ".", ".."} & set(name.split("/")):
        raise InputError(f"{named_by} names {name!r}, which is outside the checkpoint's folder")
    return name


def add_tensors(tensors: dict[str, TensorEntry], more: dict[str, TensorEntry], origin: object) -> None:
    if repeated := sorted(more.keys() & tensors.keys()):
        raise InputError(f"{origin} holds {repeated[0]}, which another shard holds too")
    tensors |= more
