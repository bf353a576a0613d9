"""The views of task=network and task=evolve."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from doppler_engine.config.sections import AdapterConfig, GenerateConfig, ModelConfig, ScoreConfig, ShardConfig

Topology = Literal["chain", "mesh", "tree", "dag"]
Combiner = Literal["voting", "weighted"]
Embedding = tuple[float, ...] | str | None


@dataclass(frozen=True)
class ExpertConfig:
    id: str
    model: ModelConfig | None
    adapters: tuple[AdapterConfig, ...]
    system: str | None
    template: str | None
    sampling: Mapping[str, object]
    embedding: Embedding


@dataclass(frozen=True)
class AgreementConfig:
    top_k: int
    min_agreement: float


@dataclass(frozen=True)
class EnsembleConfig:
    id: str
    members: tuple[str, ...]
    merge: Literal["weighted", "geometric", "max", "mixture", "agreement"]
    weights: tuple[float, ...] | None
    temperature: float
    agreement: AgreementConfig | None
    embedding: Embedding


@dataclass(frozen=True)
class RouterConfig:
    vectors: Literal["given", "hidden"]
    top_k: int


@dataclass(frozen=True)
class NodeConfig:
    id: str
    expert: str
    temperature: float | None
    weight: float | None


@dataclass(frozen=True)
class EdgeConfig:
    parent: str
    child: str
    weight: float


@dataclass(frozen=True)
class GraphConfig:
    topology: Topology
    nodes: tuple[NodeConfig, ...]
    edges: tuple[EdgeConfig, ...]
    depth: int | None
    branching: int | None
    combiner: Combiner | None


@dataclass(frozen=True)
class ExpertsConfig:
    name: str
    mode: Literal["generate", "score"]
    prompts: tuple[str, ...] | str
    chat: bool
    samples: int
    chat_date: str | None
    match: Literal["exact", "contains", "regex"] | None
    experts: tuple[ExpertConfig, ...]
    ensembles: tuple[EnsembleConfig, ...]
    router: RouterConfig | None

    def as_generate(self) -> GenerateConfig:
        return GenerateConfig(
            "generate", self.prompts, self.chat, self.samples, self.chat_date, self.match, self._shard
        )

    def as_score(self) -> ScoreConfig:
        """Only for reading its records: a network scores each one whole, in no windows."""
        return ScoreConfig("score", self.prompts, 0, 0, None, self._shard)

    @property
    def _shard(self) -> ShardConfig | None:
        return self.shard if isinstance(self, NetworkConfig) else None


@dataclass(frozen=True)
class NetworkConfig(ExpertsConfig):
    name: Literal["network"]
    network: GraphConfig
    shard: ShardConfig | None


@dataclass(frozen=True)
class FitnessConfig:
    metric: str
    goal: Literal["max", "min"]
    node_cost: float


@dataclass(frozen=True)
class IntervalConfig:
    min: float
    max: float


@dataclass(frozen=True)
class SearchSpaceConfig:
    topologies: tuple[Topology, ...]
    combiners: tuple[Combiner, ...]
    max_nodes: int
    temperature: IntervalConfig | None


@dataclass(frozen=True)
class SearchConfig:
    population: int
    generations: int
    elites: int
    tournament: int
    crossover_rate: float
    mutation_rate: float
    mutation_step: float


@dataclass(frozen=True)
class EvolveConfig(ExpertsConfig):
    name: Literal["evolve"]
    fitness: FitnessConfig
    space: SearchSpaceConfig
    search: SearchConfig
