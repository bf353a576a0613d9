"""The genetic algorithm on its own, on a problem whose optimum is known."""

import hashlib
from dataclasses import astuple, replace
from statistics import fmean

import pytest

from doppler_engine.config.tree import get_at, to_tree
from doppler_engine.tasks.evolve.config import IntervalConfig, SearchConfig, SearchSpaceConfig
from doppler_engine.tasks.evolve.search import Breeder, Rng, generations, network_of
from doppler_engine.tasks.network import SPEC
from doppler_engine.tasks.network.topology import links
from tests.support.networks import expert

EXPERTS = "abcdef"
SPACE = SearchSpaceConfig(("chain", "mesh", "tree", "dag"), ("voting", "weighted"), 4, IntervalConfig(0.0, 2.0))
# Those of conf/task/evolve.yaml, with more generations.
SEARCH = SearchConfig(20, 20, 2, 3, 0.7, 0.1, 0.2)
DIAMOND = {("n0", "n1"), ("n0", "n2"), ("n1", "n3"), ("n2", "n3")}


def likeness(network):
    """8 for a diamond of f, a, c and e: a point for each expert and each edge, less one for each wrong edge."""
    edges = {(edge.parent, edge.child) for edge in links(network)}
    placed = sum(node.expert == wanted for node, wanted in zip(network.nodes, "face", strict=False))
    return float(placed + len(edges & DIAMOND) - len(edges - DIAMOND))


def evolve(seed, score=likeness, space=SPACE, **changes):
    """The history, and the networks in the order in which they were scored."""
    scored = []

    def evaluate(networks):
        scored.extend(networks)
        return list(map(score, networks))

    return list(generations(space, replace(SEARCH, **changes), EXPERTS, True, seed, evaluate)), scored


def random_best(seed, evaluations):
    breeder, seen = Breeder(SPACE, SEARCH, EXPERTS, Rng(seed)), set()
    while len(seen) < evaluations:
        seen.add(network_of(breeder.random(), SPACE, True))
    return max(map(likeness, seen))


@pytest.mark.thorough
def test_it_beats_random_search_with_as_many_evaluations():
    ours, theirs = [], []
    for seed in range(20):
        history, scored = evolve(seed)
        best = [ranked[0].score for ranked in history]
        assert best == sorted(best)
        assert len(scored) == len(set(scored))
        ours.append(best[-1])
        theirs.append(random_best(seed, len(scored)))
    wins, losses = (sum(a > b for a, b in zip(*pair, strict=True)) for pair in ((ours, theirs), (theirs, ours)))
    print(f"{len(scored)} evaluations; mean {fmean(ours)} to {fmean(theirs)}; {wins} wins and {losses} losses")
    print(f"optimum found {ours.count(8)} times to {theirs.count(8)}")
    assert wins >= 15  # by chance, 2 times in 100
    assert ours.count(8) > theirs.count(8)


def test_one_seed_gives_one_history_on_any_python():
    history, scored = evolve(1, generations=3)
    assert history == evolve(1, generations=3)[0] != evolve(2, generations=3)[0]
    assert hashlib.sha256(repr(to_tree(scored)).encode()).hexdigest()[:16] == "9445ce13aff5fedd"


def test_selection_is_what_lifts_a_population():
    def final_mean(tournament):
        return fmean(
            member.score
            for seed in range(3)
            for member in evolve(seed, generations=6, elites=1, tournament=tournament)[0][-1]
        )

    assert final_mean(3) > final_mean(1) + 1


def test_crossover_takes_genes_from_both_parents_and_from_nowhere_else():
    breeder = Breeder(SPACE, SEARCH, EXPERTS, Rng(0))
    four = next(genome for genome in iter(breeder.random, None) if len(genome.nodes) == 4)
    parents = [replace(four, nodes=tuple(replace(node, expert=name) for node in four.nodes)) for name in "ab"]
    children = {"".join(node.expert for node in breeder.cross(*parents).nodes) for _ in range(150)}
    assert len(children) == 2**4
    assert set("".join(children)) == {"a", "b"}


def test_mutation_alone_reaches_every_part_of_a_network_and_breaks_none():
    breeder = Breeder(SPACE, replace(SEARCH, mutation_rate=0.3), EXPERTS, Rng(0))
    genome, networks = breeder.random(), []
    for _ in range(400):
        networks.append(network_of(genome := breeder.mutate(genome), SPACE, True))
    assert {network.topology for network in networks} == set(SPACE.topologies)
    assert {network.combiner for network in networks} == {None, *SPACE.combiners}
    assert {len(network.nodes) for network in networks} == {1, 2, 3, 4}
    assert {network.depth for network in networks} >= {None, 1, 2}
    assert {network.branching for network in networks} >= {None, 1}
    nodes = [node for network in networks for node in network.nodes]
    assert {node.expert for node in nodes} == set(EXPERTS)
    assert 1.8 < max(node.temperature for node in nodes) <= 2
    assert len({edge[:2] for network in networks for edge in map(astuple, network.edges)}) == 6

    class Fields:
        def __getitem__(self, key):
            return get_at({"task": task}, key.split("."))

    checks = [check for check in SPEC.checks if check.__name__.startswith(("_names", "_wiring", "_nodes"))]
    assert len(checks) == 3
    for network in networks:
        task = {"experts": list(map(expert, EXPERTS)), "ensembles": [], "network": to_tree(network)}
        assert not [fault for check in checks for fault in check(Fields())]


def test_a_space_smaller_than_the_population_is_scored_once():
    history, scored = evolve(0, space=SearchSpaceConfig(("mesh",), ("voting",), 1, None), generations=1)
    assert sorted(network.nodes[0].expert for network in scored) == list(EXPERTS)
    assert list(map(len, history)) == [20, 20]


def test_a_network_without_a_score_ranks_last():
    [ranked], _ = evolve(0, lambda network: None if len(network.nodes) > 2 else -1e9, generations=0)
    unscored = [member.score is None for member in ranked]
    assert unscored == sorted(unscored) != sorted(unscored, reverse=True)
