"""The checkpoints, weights and compiled plans that stay loaded from one run to the next."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.digests import Digests, FileStamp, stamp
from doppler_engine.artifacts.sources import checkpoint_key, open_checkpoint
from doppler_engine.backends.interface import Backend
from doppler_engine.config.root import Config
from doppler_engine.config.sections import ModelConfig
from doppler_engine.errors import InputError
from doppler_engine.loading.devices import ONLY_RANK, open_backend

MAIN = "model"  # the role of the config's own model; others are a draft, a reference or a network's experts


class Closable(Protocol):
    def close(self) -> None: ...


R = TypeVar("R", bound=Closable)


@dataclass
class _Weights:
    checkpoint: tuple[Hashable, Checkpoint] | None = None
    stamps: dict[Path, FileStamp] = field(default_factory=dict)
    backend: Backend | None = None
    device: tuple[Hashable, Hashable] = (None, None)  # the backend's and the arithmetic's sections, and the kernels'


class _Compiled(NamedTuple):
    key: object
    backends: Sequence[Backend]
    value: Any


class ModelCache:
    """Holds a model for each role. What a run does not use is freed before it loads, so memory stays flat."""

    def __init__(self, *, hash_afresh: bool = False) -> None:
        self.digests = Digests(afresh=hash_afresh)
        self.rank = ONLY_RANK
        self._weights: dict[str, _Weights] = {}
        self._compiled: dict[str, _Compiled] = {}
        self._used: set[str] = set()
        self._pinned: set[str] = set()

    def begin_run(self) -> None:
        self._used = set(self._pinned)

    def pin(self) -> None:
        """Keep the models that are loaded, for an Engine. A run that needs others in their place is refused."""
        self._pinned = set(self._weights)

    def checkpoint(self, role: str, model: ModelConfig, seed: int) -> Checkpoint:
        self._used.add(role)
        key, held = checkpoint_key(model, seed), self._weights.setdefault(role, _Weights())
        is_edited = any(stamp(path) != old for path, old in held.stamps.items())
        if not held.checkpoint or held.checkpoint[0] != key or is_edited:
            checkpoint = open_checkpoint(model, seed, self.digests)
            # `auto` and the commit that it stands for name the same weights.
            if is_edited or not held.checkpoint or _pinned_key(*held.checkpoint) != _pinned_key(key, checkpoint):
                self._free_backend(role, "files have changed on disk" if is_edited else "checkpoint is another")
                held.checkpoint, held.stamps = (key, checkpoint), {}
        held.checkpoint[1].forget_reads()
        return held.checkpoint[1]

    def backend(self, role: str, config: Config[Any]) -> tuple[Backend, bool]:
        """The backend for a resolved config, and whether an earlier run has used it."""
        self._used.add(role)
        self.free_unused()
        held, device = self._weights.setdefault(role, _Weights()), ((config.backend, config.arithmetic), config.kernels)
        if held.checkpoint:
            held.stamps |= {path: stamp(path) for path in held.checkpoint[1].files_read}
        if held.backend and held.device != device:
            if role not in self._pinned and held.device[0] == device[0] and held.backend.adopt(config.kernels):
                self._free_compiled(held.backend)
            else:
                self._free_backend(role, "backend, arithmetic or kernels are others")
        is_reused = held.backend is not None
        held.backend, held.device = held.backend or open_backend(config), device
        return held.backend, is_reused

    def compiled(self, role: str, key: object, backends: Sequence[Backend], build: Callable[[], R]) -> R:
        """What the last run built on these backends, if its key is equal and not None. The cache frees it."""
        self._used.add(role)
        if (held := self._compiled.get(role)) and (key is None or (held.key, held.backends) != (key, backends)):
            self._compiled.pop(role).value.close()
        if role not in self._compiled:
            self._compiled[role] = _Compiled(key, backends, build())
        value: R = self._compiled[role].value
        return value

    def free_unused(self) -> None:
        for role in [role for role in self._compiled if role not in self._used]:
            self._compiled.pop(role).value.close()
        for role in [role for role in self._weights if role not in self._used]:
            self._free_backend(role, "")
            del self._weights[role]

    def _free_compiled(self, backend: Backend) -> None:
        for role in [role for role, held in self._compiled.items() if backend in held.backends]:
            self._compiled.pop(role).value.close()

    def _free_backend(self, role: str, why: str) -> None:
        if role in self._pinned:
            raise InputError(f"the engine's {role} cannot serve this config, as its {why}; leave out `engine`")
        backend, self._weights[role].backend = self._weights[role].backend, None
        if backend:
            self._free_compiled(backend)
            backend.close()

    def free_unpinned(self) -> None:
        self.begin_run()
        while self._compiled:
            self._compiled.popitem()[1].value.close()
        self.free_unused()

    def close(self) -> None:
        self._pinned = set()
        self.free_unpinned()


def _pinned_key(key: Any, checkpoint: Checkpoint) -> tuple[object, ...]:
    source, _, *rest = key
    return source, checkpoint.commit, *rest
