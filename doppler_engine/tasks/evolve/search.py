"""The genetic algorithm. It knows nothing of models: its history follows from the seed and the scores alone."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

from doppler_engine.tasks.evolve.config import IntervalConfig, SearchConfig, SearchSpaceConfig
from doppler_engine.tasks.network.config import Combiner, EdgeConfig, GraphConfig, NodeConfig, Topology
from doppler_engine.tasks.network.topology import final_nodes, levels, most_children


@dataclass(frozen=True)
class Link:
    is_on: bool
    weight: float


@dataclass(frozen=True)
class NodeGenes:
    expert: str
    temperature: float | None
    weight: float
    links: tuple[Link, ...]  # one from each earlier node, so there can be no cycle


@dataclass(frozen=True)
class Genome:
    topology: Topology
    combiner: Combiner
    stages_vote: bool  # in a chain; otherwise the last one answers
    depth: int | None
    branching: int | None
    nodes: tuple[NodeGenes, ...]


def network_of(genome: Genome, space: SearchSpaceConfig, generates_last: bool) -> GraphConfig:
    """Without `generates_last`, the last nodes only score, and their temperatures have no effect."""
    topology = genome.topology if len(genome.nodes) > 1 else space.topologies[0]
    nodes = [
        NodeConfig(_name(place), genes.expert, genes.temperature, None) for place, genes in enumerate(genome.nodes)
    ]
    edges = tuple(edge for place, genes in enumerate(genome.nodes) for edge in _edges(topology, place, genes.links))
    network = GraphConfig(topology, tuple(nodes), edges, None, None, None)
    if edges and genome.depth and genome.depth <= max(levels(network).values()):
        network = replace(network, depth=genome.depth)
    if edges and genome.branching and genome.branching < most_children(network):
        network = replace(network, branching=genome.branching)
    finals = final_nodes(network)
    if len(finals) > 1 or (topology == "chain" and len(nodes) > 1 and genome.stages_vote):
        network = replace(network, combiner=genome.combiner)
    if network.combiner == "weighted":
        nodes = [replace(node, weight=genes.weight) for node, genes in zip(nodes, genome.nodes, strict=True)]
    if not generates_last:
        nodes = [replace(node, temperature=None) if node.id in finals else node for node in nodes]
    return replace(network, nodes=tuple(nodes))


def _name(place: int) -> str:
    return f"n{place}"


def _edges(topology: Topology, place: int, links: tuple[Link, ...]) -> list[EdgeConfig]:
    parents = []
    if topology == "dag":
        parents = [parent for parent, link in enumerate(links) if link.is_on]
    elif topology == "tree" and links:
        parents = [max(range(place), key=lambda parent: (links[parent].is_on, links[parent].weight))]
    return [EdgeConfig(_name(parent), _name(place), links[parent].weight) for parent in parents]


T = TypeVar("T")


class Rng:
    """All draws come from `random()`, the only method whose sequence Python promises to keep in later releases."""

    def __init__(self, seed: int) -> None:
        self._uniform = random.Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._uniform() < probability

    def below(self, count: int) -> int:
        return int(self._uniform() * count)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self._uniform()


# Numbers are rounded, so that a saved network is easy to read and a tiny change does not count as a new one.
_DECIMALS = 2
# Only ratios of weights count.
_WEIGHTS = IntervalConfig(0.01, 1.0)


class Breeder:
    def __init__(self, space: SearchSpaceConfig, search: SearchConfig, experts: Sequence[str], rng: Rng) -> None:
        self._space, self._search, self._experts, self._rng = space, search, experts, rng
        self._limits = range(1, space.max_nodes)

    def random(self) -> Genome:
        rng, space = self._rng, self._space
        return Genome(
            topology=rng.pick(space.topologies),
            combiner=rng.pick(space.combiners),
            stages_vote=rng.chance(0.5),
            depth=self._limit(),
            branching=self._limit(),
            nodes=tuple(self._node(place) for place in range(1 + rng.below(space.max_nodes))),
        )

    def child(self, ranked: Sequence[Genome]) -> Genome:
        """Its parents are chosen by tournament among `ranked`, which has the best first."""
        genome = self._winner(ranked)
        if self._rng.chance(self._search.crossover_rate):
            genome = self.cross(genome, self._winner(ranked))
        return self.mutate(genome)

    def _winner(self, ranked: Sequence[Genome]) -> Genome:
        return ranked[min(self._rng.below(len(ranked)) for _ in range(self._search.tournament))]

    def cross(self, first: Genome, second: Genome) -> Genome:
        """Each gene comes from either parent, and so does the number of nodes. Nodes are matched by their place."""
        child: Genome = self._mixed(first, second)
        nodes = [
            replace(self._mixed(ours, theirs), links=tuple(map(self._mixed, ours.links, theirs.links)))
            for ours, theirs in zip(first.nodes, second.nodes, strict=False)
        ]
        return replace(child, nodes=(*nodes, *child.nodes[len(nodes) :]))

    def mutate(self, genome: Genome) -> Genome:
        rng, space = self._rng, self._space
        nodes = [self._mutated(node) for node in genome.nodes]
        if self._strikes() and len(nodes) > 1:
            place = rng.below(len(nodes))
            later = [replace(node, links=node.links[:place] + node.links[place + 1 :]) for node in nodes[place + 1 :]]
            nodes[place:] = later
        if self._strikes() and len(nodes) < space.max_nodes:
            place = rng.below(len(nodes) + 1)
            later = [
                replace(node, links=(*node.links[:place], self._link(), *node.links[place:])) for node in nodes[place:]
            ]
            nodes[place:] = [self._node(place), *later]
        return Genome(
            topology=self._switched(genome.topology, space.topologies),
            combiner=self._switched(genome.combiner, space.combiners),
            stages_vote=genome.stages_vote != self._strikes(),
            depth=self._limit() if self._strikes() else genome.depth,
            branching=self._limit() if self._strikes() else genome.branching,
            nodes=tuple(nodes),
        )

    def _mutated(self, node: NodeGenes) -> NodeGenes:
        temperatures, temperature = self._space.temperature, node.temperature
        return NodeGenes(
            expert=self._switched(node.expert, self._experts),
            temperature=self._nudged(temperature, temperatures) if temperatures and temperature is not None else None,
            weight=self._nudged(node.weight, _WEIGHTS),
            links=tuple(
                Link(link.is_on != self._strikes(), self._nudged(link.weight, _WEIGHTS)) for link in node.links
            ),
        )

    def _mixed(self, first: Any, second: Any) -> Any:
        taken = [field.name for field in fields(first) if self._rng.chance(0.5)]
        return replace(first, **{name: getattr(second, name) for name in taken})

    def _node(self, place: int) -> NodeGenes:
        temperatures = self._space.temperature
        return NodeGenes(
            expert=self._rng.pick(self._experts),
            temperature=self._number(temperatures) if temperatures else None,
            weight=self._number(_WEIGHTS),
            links=tuple(self._link() for _ in range(place)),
        )

    def _link(self) -> Link:
        return Link(self._rng.chance(0.5), self._number(_WEIGHTS))

    def _limit(self) -> int | None:
        return self._rng.pick(self._limits) if self._limits and self._rng.chance(0.5) else None

    def _number(self, interval: IntervalConfig) -> float:
        return _within(self._rng.between(interval.min, interval.max), interval)

    def _strikes(self) -> bool:
        return self._rng.chance(self._search.mutation_rate)

    def _switched(self, value: T, choices: Sequence[T]) -> T:
        others = [choice for choice in choices if choice != value]
        return self._rng.pick(others) if self._strikes() and others else value

    def _nudged(self, value: float, interval: IntervalConfig) -> float:
        step = self._search.mutation_step * (interval.max - interval.min)
        return _within(value + self._rng.between(-step, step), interval) if self._strikes() else value


def _within(value: float, interval: IntervalConfig) -> float:
    return max(interval.min, min(round(value, _DECIMALS), interval.max))


# A place is wasted on a network that has been seen. After this many tries, few others can be within reach.
_TRIES_FOR_A_NEW_ONE = 20

# Higher is better. None, for a network that could not be scored, ranks last.
Evaluate = Callable[[list[GraphConfig]], Sequence[float | None]]


class Ranked(NamedTuple):
    genome: Genome
    network: GraphConfig
    born: int
    score: float | None


def generations(
    space: SearchSpaceConfig,
    search: SearchConfig,
    experts: Sequence[str],
    generates_last: bool,
    seed: int,
    evaluate: Evaluate,
) -> Iterator[list[Ranked]]:
    """Each generation's members, best first. `evaluate` gets its new networks together, and none twice."""
    breeder = Breeder(space, search, experts, Rng(seed))
    born: dict[GraphConfig, int] = {}
    scores: dict[GraphConfig, float | None] = {}
    ranked: list[Ranked] = []
    for generation in range(search.generations + 1):
        parents = [member.genome for member in ranked]
        members = [(elite.genome, elite.network) for elite in ranked[: search.elites]]
        while len(members) < search.population:
            for _ in range(_TRIES_FOR_A_NEW_ONE):
                genome = breeder.child(parents) if parents else breeder.random()
                if (network := network_of(genome, space, generates_last)) not in born:
                    born[network] = generation
                    break
            members.append((genome, network))
        new = list(dict.fromkeys(network for _, network in members if network not in scores))
        scores |= zip(new, evaluate(new), strict=True)
        ranked = [Ranked(genome, own, born[own], scores[own]) for genome, own in members]
        # The sort is stable, so a newcomer must do better than an elite to pass it.
        ranked.sort(key=lambda member: math.inf if member.score is None else -member.score)
        yield ranked
