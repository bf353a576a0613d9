"""What the three problems share: a relaxation on a backend, and the loop that drives it."""

import time
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from doppler_engine.arrays import Floats
from doppler_engine.backends.cpu.backend import CpuBackend
from doppler_engine.backends.interface import Backend
from doppler_engine.config.root import Config
from doppler_engine.engine.results import Row
from doppler_engine.errors import RunError
from doppler_engine.loading.model_cache import MAIN
from doppler_engine.tasks.energy import report
from doppler_engine.tasks.energy.config import EnergyConfig
from doppler_engine.tasks.energy.relaxation import Relaxation, RelaxationSpec, State, Stop
from doppler_engine.tasks.energy.report import HistoryPoint, RelaxedBoard, RelaxedState, ScoredRow
from doppler_engine.tasks.task import FinishedRun, Loaded, RunContext, Task

_PROBLEMS = {"quintel": "states:SolveBoard", "l2": "states:RelaxToTarget", "row_head": "row_head:ScoreRows"}


class Trajectory(NamedTuple):
    history: list[HistoryPoint]  # it ends with the final state
    components: Floats
    stop: Stop


class EnergyTask(Task[EnergyConfig]):
    headlines = ("energy", "rules_satisfied", "relaxation_steps", "mean_row_score")
    section = staticmethod(report.section)
    spec: RelaxationSpec
    initial: State
    model_files: tuple[Path, ...] = ()
    _seconds: float | None = None  # a resumed run may have nothing left to do

    @classmethod
    def create(cls, config: Config[EnergyConfig], context: RunContext) -> Task[EnergyConfig]:
        task: Task[EnergyConfig] = resolve_name(f"{__package__}.{_PROBLEMS[config.task.problem.name]}")(config, context)
        return task

    @classmethod
    def row_class(cls, settings: EnergyConfig) -> type[Row]:
        return {"quintel": RelaxedBoard, "l2": RelaxedState, "row_head": ScoredRow}[settings.problem.name]

    def load(self) -> Loaded:
        started = time.perf_counter()
        backend, _ = self.context.models.backend(MAIN, self.config)
        self.relaxation = self.context.models.compiled(MAIN, None, [backend], lambda: relaxation_on(backend, self.spec))
        self._load_seconds = time.perf_counter() - started
        return Loaded(backend.device, self.relaxation.kernel_digests, dict.fromkeys(self.model_files, "model"))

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

    def metrics(self, rows: Iterable[Any]) -> dict[str, Any]:
        return self.quality(rows) | {
            "relaxation_seconds": self._seconds,
            "load_seconds": self._load_seconds,
            "peak_device_bytes": self.relaxation.device_bytes,
        }

    @classmethod
    def summary(cls, run: FinishedRun) -> tuple[list[str], list[str]]:
        return report.summary(run), []


def relaxation_on(backend: Backend, spec: RelaxationSpec) -> Relaxation:
    """Only the backend's own module is imported, since the GPU's needs wgpu."""
    module = "cpu:CpuRelaxation" if isinstance(backend, CpuBackend) else "gpu:GpuRelaxation"
    relaxation: Relaxation = resolve_name(f"{__package__}.{module}")(backend, spec)
    return relaxation
