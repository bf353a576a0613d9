# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from collections.abc import Mapping
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from doppler_engine.config.sections import AdapterConfig, ModelConfig, ShardConfig
from typing import Literal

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

Topology = Literal["chain", "mesh", "tree", "dag"]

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

Combiner = Literal["voting", "weighted"]

@dataclass(frozen=True)
class GraphConfig:
    topology: Topology
    nodes: tuple[NodeConfig, ...]
    edges: tuple[EdgeConfig, ...]
    depth: int | None
    branching: int | None
    combiner: Literal["voting", "weighted"] | None

@dataclass(frozen=True)
class NetworkConfig(TaskConfig):
    name: Literal["network"]
    mode: Literal["generate", "score"]
    prompts: tuple[str, ...] | str
    chat: bool
    samples: int
    chat_date: str | None
    chat_variables: Mapping[str, object]
    match: Literal["exact", "contains", "regex", "tool_calls"] | None
    experts: tuple[ExpertConfig, ...]
    ensembles: tuple[EnsembleConfig, ...]
    router: RouterConfig | None
    network: GraphConfig
    shard: ShardConfig | None
