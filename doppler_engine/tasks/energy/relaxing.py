"""What the three problems share: a relaxation on a backend, and the loop that drives it."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from doppler_engine.arrays import Floats
from doppler_engine.engine.results import Row
from doppler_engine.errors import RunError
from doppler_engine.loading.model_cache import Residence
from doppler_engine.tasks.energy.relaxation import RelaxationSpec, State, Stop
from doppler_engine.tasks.energy.results import HistoryPoint
from doppler_engine.tasks.task import Loaded, Task


class Trajectory(NamedTuple):
    history: list[HistoryPoint]  # it ends with the final state
    components: Floats
    stop: Stop


class RelaxingTask(Task):
    spec: RelaxationSpec
    initial: State
    _seconds: float | None = None  # a resumed run may have nothing left to do

    def load(self, residence: Residence) -> Loaded:
        started = time.perf_counter()
        backend, _ = residence.backend(self.config, None)
        self.relaxation = residence.machine(self.spec, lambda: backend.relaxation(self.spec))
        self._load_seconds = time.perf_counter() - started
        return Loaded(self.relaxation.device, self.relaxation.kernel_digests, self.files(), observer=None)

    def files(self) -> dict[Path, str]:
        return {}

    def relax(self) -> Trajectory:
        started, every = time.perf_counter(), self.spec.loop.history_every
        self.relaxation.start(self.initial)
        history: list[HistoryPoint] = []
        step, stop = -1, Stop.RUNNING
        while stop == Stop.RUNNING:
            energies, components, stop = self.relaxation.advance()
            for energy in energies.tolist():
                step += 1
                if step % every == 0:
                    history.append({"step": step, "energy": energy})
        if stop == Stop.NOT_FINITE:
            raise RunError(
                f"the energy is not finite at step {step}: it or the {self.spec.dtype} state overflowed; "
                "use smaller values or a smaller step_size" + (", or task.dtype=f32" * (self.spec.dtype == "f16"))
            )
        if step % every:
            history.append({"step": step, "energy": energy})
        self._seconds = time.perf_counter() - started
        return Trajectory(history, components, stop)

    @abstractmethod
    def quality(self, results: Iterable[Row]) -> dict[str, Any]: ...

    def metrics(self, results: Iterable[Row]) -> dict[str, Any]:
        return self.quality(results) | {
            "relaxation_seconds": self._seconds,
            "load_seconds": self._load_seconds,
            "peak_device_bytes": self.relaxation.device_bytes,
        }
