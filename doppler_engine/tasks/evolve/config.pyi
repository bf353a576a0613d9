# Generated from schemas/ by `python -m tests.support.generate`. Edit the schemas, not this.
from collections.abc import Mapping
from dataclasses import dataclass
from doppler_engine.config.root import TaskConfig
from doppler_engine.tasks.network.config import EnsembleConfig, ExpertConfig, RouterConfig
from typing import Literal

Embedding = tuple[float, ...] | str | None

@dataclass(frozen=True)
class FitnessConfig:
    metric: Literal["accuracy", "accuracy_per_byte", "mean_logprob", "perplexity", "tokens_per_sample", "stop_rate"]
    goal: Literal["max", "min"]
    node_cost: float

@dataclass(frozen=True)
class IntervalConfig:
    min: float
    max: float

@dataclass(frozen=True)
class SearchSpaceConfig:
    topologies: tuple[Literal["chain", "mesh", "tree", "dag"], ...]
    combiners: tuple[Literal["voting", "weighted"], ...]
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
class EvolveConfig(TaskConfig):
    name: Literal["evolve"]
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
    fitness: FitnessConfig
    space: SearchSpaceConfig
    search: SearchConfig
