"""A whole config. It holds only the sections that its task uses, so there is a view for each set of them."""

from dataclasses import dataclass

from doppler_engine.config.sections import (
    AdapterConfig,
    BackendConfig,
    BenchConfig,
    ContiguousCacheConfig,
    DiagnosticsConfig,
    DraftSpeculationConfig,
    GenerateConfig,
    HotSwapConfig,
    KernelsConfig,
    ModelConfig,
    NgramSpeculationConfig,
    NoSpeculationConfig,
    OutputConfig,
    PagedCacheConfig,
    SamplingConfig,
    SchedulerConfig,
    ScoreConfig,
    ServerConfig,
    StructuredConfig,
    TieredCacheConfig,
)
from doppler_engine.tasks.energy.config import EnergyConfig
from doppler_engine.tasks.network.config import EvolveConfig, NetworkConfig
from doppler_engine.tasks.train.config import TrainConfig
from doppler_engine.tasks.tune.config import TuneConfig


@dataclass(frozen=True)
class InferenceConfig:
    """A section that is None is absent from the YAML."""

    schema_version: int
    seed: int
    task: GenerateConfig | StructuredConfig | ScoreConfig | BenchConfig | NetworkConfig | EvolveConfig | TuneConfig
    model: ModelConfig
    adapters: tuple[AdapterConfig, ...]
    backend: BackendConfig
    kernels: KernelsConfig
    sampling: SamplingConfig | None  # None for a task that draws no tokens
    kv_cache: PagedCacheConfig | ContiguousCacheConfig | TieredCacheConfig
    scheduler: SchedulerConfig
    speculative: NoSpeculationConfig | NgramSpeculationConfig | DraftSpeculationConfig | None
    diagnostics: DiagnosticsConfig
    output: OutputConfig
    hot_swap: HotSwapConfig | None
    server: ServerConfig | None

    @property
    def reference(self) -> str | None:
        return self.task.reference if self.task.name == "score" else None


@dataclass(frozen=True)
class TrainRoot:
    schema_version: int
    seed: int
    task: TrainConfig
    model: ModelConfig
    backend: BackendConfig
    kernels: KernelsConfig
    output: OutputConfig


@dataclass(frozen=True)
class EnergyRoot:
    schema_version: int
    seed: int
    task: EnergyConfig
    backend: BackendConfig
    output: OutputConfig

    @property
    def kernels(self) -> None:
        """Its kernels have one form, and need no optional feature."""


Config = InferenceConfig | TrainRoot | EnergyRoot
