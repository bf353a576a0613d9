"""A genome, and the network that it stands for.

Any genome gives a valid network, so crossover and mutation need no repair. A gene that has no effect, such as an edge
in a mesh, is carried along and left out of the network. Genomes that differ only there are thus scored once.
"""

from dataclasses import dataclass, replace

from doppler_engine.config.network_shape import final_nodes, levels, most_children
from doppler_engine.config.network_views import (
    Combiner,
    EdgeConfig,
    GraphConfig,
    NodeConfig,
    SearchSpaceConfig,
    Topology,
)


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
