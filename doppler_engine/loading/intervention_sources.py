"""Where an intervention's vectors come from: a file, a probe of a finished run, or arrays in Python."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts.digests import stamp
from doppler_engine.artifacts.gguf.header import read_header
from doppler_engine.artifacts.probe_tensors import (
    PROBE_MEANS,
    group_name,
    probe_tensor_files,
    read_probe_file,
    tensor_name,
)
from doppler_engine.artifacts.safetensors import read_arrays
from doppler_engine.artifacts.stored_checkpoint import open_tensor
from doppler_engine.config.sections import MeanSourceConfig, PatchSourceConfig, PositionsChoice
from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.graph.selection import Extent
from doppler_engine.storage import read_stored

_RECEIPT = "receipt.json"
_KEPT_BYTES = 8 << 20  # of each layer of a patch's source, for the next job of a sweep
_OTHER_FORMATS = (".npy", ".npz", ".pt", ".pth", ".pkl", ".json")
Layer = int | None


class SampleKey(NamedTuple):
    id: str | int
    sample: int
    window: int


class Rows(ABC):
    """A source that has a vector for each position, in one layer."""

    @abstractmethod
    def at(self, sample: SampleKey, extent: Extent, positions: PositionsChoice) -> dict[int, Floats]:
        """By the position that each goes to. Those of the given tokens must all be there; later ones may run out."""


class Vectors(NamedTuple):
    values: Floats | Rows
    dims: tuple[int, ...] | None = None  # those that a probe saved, if not all


class Source(NamedTuple):
    name: str
    by_layer: Mapping[Layer, Vectors]
    is_for_any_layer: bool  # then it has the one layer None
    files: tuple[Path, ...] = ()
    named_layer: Layer = None  # of a file's only tensor, if it is named as those of a file of layers are


def open_source(source: str | PatchSourceConfig | MeanSourceConfig) -> Source:
    if isinstance(source, str):
        if (path := Path(source).absolute()).is_dir():
            raise InputError(f"{path} is a folder; for a probe of a run, give {{run: FOLDER, probe: ID}}")
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise InputError(f"{path} is not read; save the vector as safetensors, or pass the array from Python")
        return _vector_file(path, stamp(path))
    folder = Path(source.run).absolute()
    if not (receipt := folder / _RECEIPT).is_file() or read_stored(receipt, "receipt")["status"] != "complete":
        raise InputError(f"{folder} is not the folder of a finished run")
    if isinstance(source, MeanSourceConfig):
        return _mean(folder, source)
    return _patch(folder, source.probe, tuple((path, stamp(path)) for path in probe_tensor_files(folder)))


@lru_cache(maxsize=16)
def _vector_file(path: Path, version: object) -> Source:
    if is_gguf := path.suffix.lower() == ".gguf":
        header = read_header(path, path.name)
        if header.metadata.get("general.architecture") != "controlvector":
            raise InputError(f"{path} is not a control vector")
        arrays = {name: open_tensor(name, entry, path.parent).whole().copy() for name, entry in header.tensors.items()}
    else:
        arrays = read_arrays(path)
    for name, array in arrays.items():
        if array.size != array.shape[-1]:
            raise InputError(f"{path}: {name} has the shape {list(array.shape)}, and must be one vector")
    if len(arrays) == 1 and not is_gguf:
        [(name, array)] = arrays.items()
        named = re.fullmatch(r"layers?[._](\d+)", name)
        return Source(str(path), {None: Vectors(array.ravel())}, True, (path,), int(named[1]) if named else None)
    numbers = [re.findall(r"\d+", name) for name in arrays]
    if not arrays or any(len(found) != 1 for found in numbers) or len({int(n) for (n,) in numbers}) < len(arrays):
        problem = "one tensor, or one for each layer with its number in the name, as in `layer.3`"
        raise InputError(f"{path} must hold {problem}; it has {', '.join(arrays) or 'none':.200}")
    layers: dict[Layer, Vectors] = {
        int(n): Vectors(each.ravel()) for (n,), each in zip(numbers, arrays.values(), strict=True)
    }
    return Source(str(path), layers, False, (path,))


def array_source(given: Any) -> Source:
    """A vector, or a row for each position; or a mapping from layers to those."""
    by_layer = given if isinstance(given, Mapping) else {None: given}
    found: dict[Layer, Vectors] = {}
    for layer, each in by_layer.items():
        try:
            with np.errstate(over="ignore"):
                array = np.array(np.asarray(each), np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"must be a path, a probe of a run, or an array of numbers ({error})") from error
        if array.ndim not in (1, 2) or not array.size:
            raise InputError(f"must be a vector, or have a row for each position; its shape is {list(array.shape)}")
        is_one = array.size == array.shape[-1]
        found[None if layer is None else int(layer)] = Vectors(array.ravel() if is_one else _ArrayRows(array))
    return Source("the array", found, not isinstance(given, Mapping))


def is_array(source: object) -> bool:
    if isinstance(source, Mapping):
        return bool(source) and all(isinstance(layer, Integral) for layer in source)
    return isinstance(source, list | tuple) or hasattr(source, "__array__")


def _described(about: dict[str, Any], probe: str, folder: Path, kind: str) -> list[tuple[str, dict[str, Any]]]:
    if not (own := [(name, each) for name, each in about["tensors"].items() if each["probe"] == probe]):
        known = list(dict.fromkeys(each["probe"] for each in about["tensors"].values()))
        advice = did_you_mean(probe, known) or f"; it has {', '.join(known) or 'none'}"
        raise InputError(f"the run in {folder} has no probe {probe!r} that saved {kind}{advice}")
    return own


def _saved_dims(described: dict[str, Any]) -> tuple[int, ...] | None:
    return None if described["dims"] is None else tuple(described["dims"])


def _mean(folder: Path, source: MeanSourceConfig) -> Source:
    if not (path := folder / PROBE_MEANS).is_file():
        raise InputError(f"the run in {folder} saved no means; its probe needs `save: {{mean_by: FIELD}}`")
    tensors, about = read_probe_file(path)
    own = _described(about, source.probe, folder, "means")
    groups = list(dict.fromkeys(each["group"] for _, each in own))

    def mean(layer: Layer, group: object) -> Floats:
        if group_name(group) not in groups:
            raise InputError(f"the probe {source.probe} has no mean of {group!r}; it has {', '.join(groups):.200}")
        return tensors[f"{tensor_name(source.probe, layer)}/{group_name(group)}"]

    layers = {
        layer: Vectors(mean(layer, source.mean) - (0 if source.minus is None else mean(layer, source.minus)), dims)
        for layer, dims in {each["layer"]: _saved_dims(each) for _, each in own}.items()
    }
    return Source(f"the probe {source.probe} in {folder}", layers, False, (path,))


@lru_cache(maxsize=4)  # a sweep's jobs share one
def _patch(folder: Path, probe: str, files: tuple[tuple[Path, object], ...]) -> Source:
    if not files:
        raise InputError(f"the run in {folder} saved no tensors; its probe needs `save: tensors`")
    index: dict[tuple[str | int, int], dict[int, Path]] = {}
    for path, _ in files:
        about = read_probe_file(path, ()).about
        index.setdefault((about["id"], about.get("window", 0)), {})[about["sample"]] = path
    if about["prompt_length"] is None:
        raise InputError(f"the run in {folder} is of an earlier release, whose probes cannot be a source; run it again")
    own = _described(about, probe, folder, "tensors")
    if "group" in own[0][1] or "lens" in own[0][1]:
        cure = "name one with `mean` and `minus`" if "group" in own[0][1] else "use one with `save: tensors`"
        raise InputError(f"the probe {probe} in {folder} did not save each position's values; {cure}")
    name = f"the probe {probe} in {folder}"
    layers = {each["layer"]: Vectors(_SavedRows(name, index, tensor), _saved_dims(each)) for tensor, each in own}
    return Source(name, layers, False, tuple(path for path, _ in files))


def _given_range(extent: Extent, positions: PositionsChoice) -> range:
    """Those of the tokens that the sequence is given."""
    stop = extent.generated_from if positions == "prompt" else extent.prompt_length
    return range(extent.generated_from if positions == "generated" else 0, stop)


class _ArrayRows(Rows):
    def __init__(self, rows: Floats) -> None:
        self._rows = rows

    def at(self, sample: SampleKey, extent: Extent, positions: PositionsChoice) -> dict[int, Floats]:
        if isinstance(positions, tuple):
            places = sorted({place for place in map(extent.absolute, positions) if place >= 0})
        else:
            given = _given_range(extent, positions)
            places = list(
                given if positions == "prompt" else range(given.start, max(given.stop, given.start + len(self._rows)))
            )
        if len(places) != len(self._rows):
            raise InputError(f"the array has {len(self._rows)} rows for {len(places)} positions")
        return dict(zip(places, self._rows, strict=True))


class _SavedRows(Rows):
    def __init__(self, name: str, index: dict[tuple[str | int, int], dict[int, Path]], tensor: str) -> None:
        self._name, self._index, self._tensor = name, index, tensor
        self._kept: dict[Path, tuple[dict[int, Floats], Extent]] = {}
        self._kept_bytes = 0

    def _file(self, key: SampleKey) -> Path:
        """The same sample or choice of the record, or its only one."""
        if not (samples := self._index.get((key.id, key.window))):
            raise InputError(f"{self._name} lacks the record {key.id!r}" + f", window {key.window}" * bool(key.window))
        if key.sample not in samples and len(samples) > 1:
            raise InputError(f"{self._name} lacks sample {key.sample} of the record {key.id!r}")
        return samples.get(key.sample) or next(iter(samples.values()))

    def _read(self, path: Path) -> tuple[dict[int, Floats], Extent]:
        tensors, about = read_probe_file(path, (self._tensor, where := f"{self._tensor}.positions"))
        saved = dict(zip(tensors[where].tolist(), tensors[self._tensor], strict=True))
        found = saved, Extent(about["prompt_length"], about["generated_from"])
        self._kept_bytes += tensors[self._tensor].nbytes
        if self._kept_bytes <= _KEPT_BYTES:
            self._kept[path] = found
        return found

    def at(self, sample: SampleKey, extent: Extent, positions: PositionsChoice) -> dict[int, Floats]:
        saved, theirs = self._kept.get(path := self._file(sample)) or self._read(path)
        if isinstance(positions, tuple):
            origins = {extent.absolute(each): theirs.absolute(each) for each in positions if extent.absolute(each) >= 0}
        elif theirs.generated_from != extent.generated_from:
            raise InputError(
                f"{self._name} had a prompt of {theirs.generated_from} tokens for the record {sample.id!r}, and this "
                f"one has {extent.generated_from}; list the positions, where negative ones count from each one's end"
            )
        else:
            origins = {
                each: each for each in (*_given_range(extent, positions), *saved) if extent.includes(positions, each)
            }
        for place, origin in origins.items():
            if origin not in saved and place < extent.prompt_length:
                raise InputError(f"{self._name} did not save position {origin} of the record {sample.id!r}")
        return {place: saved[origin] for place, origin in origins.items() if origin in saved}
