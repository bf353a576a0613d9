"""A LoRA adapter in memory, whatever format it was read from."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.errors import InputError

_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)*")

# What an update applies to: a module's name from `bare_module`, or a layer and a projection's role in it.
Target = str | tuple[int, str]


def bare_module(name: str) -> str:
    """A module's name without the prefixes that differ between Transformers' classes for one model."""
    return _WRAPPERS.sub("", name)


@dataclass(frozen=True, eq=False)
class LowRank:
    """LoRA A and B for one projection, adding scale * (x @ a.T) @ b.T. `name` is what its file calls it."""

    name: str
    a: Floats
    b: Floats
    scale: float

    def __post_init__(self) -> None:
        if not (np.isfinite(self.a).all() and np.isfinite(self.b).all()):
            raise InputError(f"{self.name} holds NaN or infinity")


class AdapterTemplate(NamedTuple):
    """The chat template that was saved with an adapter."""

    file: Path
    source: str


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    name: str
    source: str  # with its commit, if it is on the hub
    base_model: str | None
    updates: Mapping[Target, LowRank]
    files: tuple[Path, ...]
    template: AdapterTemplate | None = None

    @cached_property
    def digest(self) -> bytes:
        """A hash of the weights and scales. The adapter's name and source do not count."""
        running = hashlib.sha256()
        for target, update in sorted(self.updates.items(), key=lambda item: str(item[0])):
            running.update(repr((target, update.a.shape, update.b.shape, update.scale)).encode())
            running.update(update.a.tobytes() + update.b.tobytes())
        return running.digest()


def paired(halves: Mapping[tuple[str, str], Floats]) -> dict[str, tuple[Floats, Floats]]:
    """Each module's LoRA A and B, from matrices keyed by module and "a" or "b"."""
    modules = dict.fromkeys(module for module, _ in halves)
    if not modules:
        raise InputError("it holds no tensors")
    for module in modules:
        for half in "ab":
            if (module, half) not in halves:
                raise InputError(f"{module} lacks its matrix lora_{half.upper()}")
    return {module: (halves[module, "a"], halves[module, "b"]) for module in modules}


def refuse_other_rank(module: str, a: Floats, b: Floats, rank: int) -> None:
    if a.ndim != 2 or b.ndim != 2 or (len(a), b.shape[1]) != (rank, rank):
        raise InputError(
            f"{module} has matrices of {list(a.shape)} and {list(b.shape)}, "
            f"but rank {rank} needs A as [{rank}, inputs] and B as [outputs, {rank}]"
        )
