"""The checkpoint, weights and machine that stay loaded from one run to the next."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.artifacts.digests import Digests, FileStamp, stamp
from doppler_engine.artifacts.sources import checkpoint_key, open_checkpoint
from doppler_engine.backends.interface import Backend
from doppler_engine.config.root import Config
from doppler_engine.config.sections import ModelConfig
from doppler_engine.loading.devices import ONLY_RANK, open_backend


class Reusable(Protocol):
    def start_over(self) -> bool: ...

    def close(self) -> None: ...


M = TypeVar("M", bound=Reusable)


class Residence:
    """It holds the models of one run at a time, so memory stays flat however many runs pass through."""

    def __init__(self, *, hash_afresh: bool = False) -> None:
        self.digests = Digests(afresh=hash_afresh)
        self.worker = ONLY_RANK
        self._checkpoint: tuple[Hashable, Checkpoint] | None = None
        self._backend: tuple[tuple[Hashable, Hashable], Backend] | None = None
        self._stamps: dict[Path, FileStamp] = {}
        self._machine: tuple[object, Any] | None = None
        self._draft: Residence | None = None
        self._guests: list[Residence] = []

    def checkpoint(self, model: ModelConfig, seed: int) -> Checkpoint:
        key = checkpoint_key(model, seed)
        if (
            not self._checkpoint
            or self._checkpoint[0] != key
            or any(stamp(path) != old for path, old in self._stamps.items())
        ):
            self.close()
            self._checkpoint = key, open_checkpoint(model, seed, self.digests)
        self._checkpoint[1].forget_reads()
        return self._checkpoint[1]

    def backend(self, config: Config, checkpoint: Checkpoint | None) -> tuple[Backend, bool]:
        """The backend for a resolved config, and whether an earlier run has used it."""
        if checkpoint:
            self._stamps |= {path: stamp(path) for path in checkpoint.files_read}
        key = config.backend, config.kernels
        if self._backend and self._backend[0] == key:
            return self._backend[1], True
        if self._backend and self._backend[0][0] == config.backend and self._backend[1].adopt(config.kernels):
            self._close_machine()
            self._backend = key, self._backend[1]
            return self._backend[1], True
        self._close_backend()
        self._backend = key, open_backend(config)
        return self._backend[1], False

    def machine(self, key: object, build: Callable[[], M]) -> M:
        """The last run's, if it has the same key and is fit for another."""
        if not self._machine or self._machine[0] != key or not self._machine[1].start_over():
            self._close_machine()
            self._machine = key, build()
        machine: M = self._machine[1]
        return machine

    def for_draft(self) -> "Residence":
        self._draft = self._draft or self._annex()
        return self._draft

    def guests(self, count: int) -> list["Residence"]:
        """One for each further model of a network. Any others are freed."""
        while len(self._guests) > count:
            self._close_machine()
            self._guests.pop().close()
        self._guests += [self._annex() for _ in range(count - len(self._guests))]
        return self._guests

    def _annex(self) -> "Residence":
        annex = Residence()
        annex.digests = self.digests
        return annex

    def close_draft(self) -> None:
        if self._draft:
            self._close_machine()
            self._draft.close()
            self._draft = None

    def close(self) -> None:
        self._checkpoint, self._stamps = None, {}
        self.close_draft()
        self.guests(0)
        self._close_backend()

    def _close_machine(self) -> None:
        held, self._machine = self._machine, None
        if held:
            held[1].close()

    def _close_backend(self) -> None:
        self._close_machine()
        held, self._backend = self._backend, None
        if held:
            held[1].close()
