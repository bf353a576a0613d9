"""A whole config. It holds only the sections that its task uses, so there is a view for each set of them."""

from dataclasses import dataclass

from doppler_engine.config import views
from doppler_engine.config.energy_views import EnergyTask
from doppler_engine.config.network_views import EvolveTask, NetworkTask
from doppler_engine.config.server_views import Server
from doppler_engine.config.train_views import TrainTask
from doppler_engine.config.tune_views import TuneTask


@dataclass(frozen=True)
class InferenceConfig:
    """A section that is None is absent from the YAML."""

    schema_version: int
    seed: int
    task: (
        views.GenerateTask
        | views.StructuredTask
        | views.ScoreTask
        | views.BenchTask
        | NetworkTask
        | EvolveTask
        | TuneTask
    )
    model: views.Model
    adapters: tuple[views.AdapterUse, ...]
    backend: views.Backend
    kernels: views.Kernels
    sampling: views.Sampling | None  # None for a task that draws no tokens
    kv_cache: views.PagedCache | views.ContiguousCache | views.TieredCache
    scheduler: views.Scheduler
    speculative: views.NoSpeculation | views.NgramSpeculation | views.DraftSpeculation | None
    diagnostics: views.Diagnostics
    output: views.Output
    hot_swap: views.HotSwap | None
    server: Server | None

    @property
    def reference(self) -> str | None:
        return self.task.reference if self.task.name == "score" else None


@dataclass(frozen=True)
class TrainConfig:
    schema_version: int
    seed: int
    task: TrainTask
    model: views.Model
    backend: views.Backend
    kernels: views.Kernels
    output: views.Output


@dataclass(frozen=True)
class EnergyConfig:
    schema_version: int
    seed: int
    task: EnergyTask
    backend: views.Backend
    output: views.Output

    @property
    def kernels(self) -> None:
        """Its kernels have one form, and need no optional feature."""


Config = InferenceConfig | TrainConfig | EnergyConfig
