"""A network's wiring: which node feeds which, and in what order they can run."""

from collections import Counter
from graphlib import TopologicalSorter
from itertools import pairwise

from doppler_engine.tasks.network.config import EdgeConfig, GraphConfig


def links(network: GraphConfig) -> tuple[EdgeConfig, ...]:
    """The edges, heaviest first. A chain's edges follow from the order of its nodes."""
    if network.topology == "chain":
        return tuple(EdgeConfig(parent.id, child.id, 1.0) for parent, child in pairwise(network.nodes))
    return tuple(sorted(network.edges, key=lambda edge: -edge.weight))


def levels(network: GraphConfig) -> dict[str, int]:
    """The longest path from a root to each node. A cycle raises a CycleError."""
    edges = links(network)
    parents = {node.id: [edge.parent for edge in edges if edge.child == node.id] for node in network.nodes}
    found: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        found[name] = 1 + max((found[parent] for parent in parents[name]), default=-1)
    return found


def most_children(network: GraphConfig) -> int:
    return max(Counter(edge.parent for edge in links(network)).values(), default=0)


def _within_depth(network: GraphConfig) -> set[str]:
    return {name for name, level in levels(network).items() if network.depth is None or level < network.depth}


def live_links(network: GraphConfig) -> list[EdgeConfig]:
    """The edges that `depth` does not cut."""
    within = _within_depth(network)
    return [edge for edge in links(network) if edge.child in within]


def final_nodes(network: GraphConfig) -> list[str]:
    """The nodes within `depth` that have no child within it."""
    finals = _within_depth(network) - {edge.parent for edge in live_links(network)}
    return [node.id for node in network.nodes if node.id in finals]


def voting_nodes(network: GraphConfig) -> list[str]:
    """The nodes that a combiner chooses among, in the order in which they win ties: a chain's last stage first."""
    if network.topology == "chain" and network.combiner:
        return [node.id for node in reversed(network.nodes)]
    return final_nodes(network)
