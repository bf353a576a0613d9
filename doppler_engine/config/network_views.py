"""The views of task=network and task=evolve."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from doppler_engine.config.views import AdapterUse, GenerateTask, Model, ScoreTask, Shard

Topology = Literal["chain", "mesh", "tree", "dag"]
Combiner = Literal["voting", "weighted"]
Embedding = tuple[float, ...] | str | None


@dataclass(frozen=True)
class Expert:
    id: str
    model: Model | None
    adapters: tuple[AdapterUse, ...]
    system: str | None
    template: str | None
    sampling: Mapping[str, object]
    embedding: Embedding


@dataclass(frozen=True)
class Agreement:
    top_k: int
    min_agreement: float


@dataclass(frozen=True)
class Ensemble:
    id: str
    members: tuple[str, ...]
    merge: Literal["weighted", "geometric", "max", "mixture", "agreement"]
    weights: tuple[float, ...] | None
    temperature: float
    agreement: Agreement | None
    embedding: Embedding


@dataclass(frozen=True)
class Router:
    vectors: Literal["given", "hidden"]
    top_k: int


@dataclass(frozen=True)
class Node:
    id: str
    expert: str
    temperature: float | None
    weight: float | None


@dataclass(frozen=True)
class Edge:
    parent: str
    child: str
    weight: float


@dataclass(frozen=True)
class Network:
    topology: Topology
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    depth: int | None
    branching: int | None
    combiner: Combiner | None


@dataclass(frozen=True)
class ExpertsTask:
    name: str
    mode: Literal["generate", "score"]
    prompts: tuple[str, ...] | str
    chat: bool
    samples: int
    chat_date: str | None
    match: Literal["exact", "contains", "regex"] | None
    experts: tuple[Expert, ...]
    ensembles: tuple[Ensemble, ...]
    router: Router | None

    def as_generate(self) -> GenerateTask:
        return GenerateTask("generate", self.prompts, self.chat, self.samples, self.chat_date, self.match, self._shard)

    def as_score(self) -> ScoreTask:
        """Only for reading its records: a network scores each one whole, in no windows."""
        return ScoreTask("score", self.prompts, 0, 0, None, self._shard)

    @property
    def _shard(self) -> Shard | None:
        return self.shard if isinstance(self, NetworkTask) else None


@dataclass(frozen=True)
class NetworkTask(ExpertsTask):
    name: Literal["network"]
    network: Network
    shard: Shard | None


@dataclass(frozen=True)
class Fitness:
    metric: str
    goal: Literal["max", "min"]
    node_cost: float


@dataclass(frozen=True)
class Interval:
    min: float
    max: float


@dataclass(frozen=True)
class Space:
    topologies: tuple[Topology, ...]
    combiners: tuple[Combiner, ...]
    max_nodes: int
    temperature: Interval | None


@dataclass(frozen=True)
class Search:
    population: int
    generations: int
    elites: int
    tournament: int
    crossover_rate: float
    mutation_rate: float
    mutation_step: float


@dataclass(frozen=True)
class EvolveTask(ExpertsTask):
    name: Literal["evolve"]
    fitness: Fitness
    space: Space
    search: Search
