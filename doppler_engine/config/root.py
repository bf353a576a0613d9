"""A whole config. It holds only the sections that its task uses, so there is a view for each set of them."""

from dataclasses import dataclass

from doppler_engine.config import views
from doppler_engine.config.energy_views import EnergyConfig
from doppler_engine.config.network_views import EvolveConfig, NetworkConfig
from doppler_engine.config.server_views import ServerConfig
from doppler_engine.config.train_views import TrainConfig
from doppler_engine.config.tune_views import TuneConfig


@dataclass(frozen=True)
class InferenceConfig:
    """A section that is None is absent from the YAML."""

    schema_version: int
    seed: int
    task: (
        views.GenerateConfig
        | views.StructuredConfig
        | views.ScoreConfig
        | views.BenchConfig
        | NetworkConfig
        | EvolveConfig
        | TuneConfig
    )
    model: views.ModelConfig
    adapters: tuple[views.AdapterConfig, ...]
    backend: views.BackendConfig
    kernels: views.KernelsConfig
    sampling: views.SamplingConfig | None  # None for a task that draws no tokens
    kv_cache: views.PagedCacheConfig | views.ContiguousCacheConfig | views.TieredCacheConfig
    scheduler: views.SchedulerConfig
    speculative: views.NoSpeculationConfig | views.NgramSpeculationConfig | views.DraftSpeculationConfig | None
    diagnostics: views.DiagnosticsConfig
    output: views.OutputConfig
    hot_swap: views.HotSwapConfig | None
    server: ServerConfig | None

    @property
    def reference(self) -> str | None:
        return self.task.reference if self.task.name == "score" else None


@dataclass(frozen=True)
class TrainRoot:
    schema_version: int
    seed: int
    task: TrainConfig
    model: views.ModelConfig
    backend: views.BackendConfig
    kernels: views.KernelsConfig
    output: views.OutputConfig


@dataclass(frozen=True)
class EnergyRoot:
    schema_version: int
    seed: int
    task: EnergyConfig
    backend: views.BackendConfig
    output: views.OutputConfig

    @property
    def kernels(self) -> None:
        """Its kernels have one form, and need no optional feature."""


Config = InferenceConfig | TrainRoot | EnergyRoot
