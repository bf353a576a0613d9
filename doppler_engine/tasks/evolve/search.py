"""The genetic algorithm. It knows nothing of models: its history follows from the seed and the scores alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from doppler_engine.tasks.evolve.config import SearchConfig, SearchSpaceConfig
from doppler_engine.tasks.evolve.genome import Breeder, Genome, Rng, network_of
from doppler_engine.tasks.network.config import GraphConfig

# A place is wasted on a network that has been seen. After this many tries, few others can be within reach.
_TRIES_FOR_A_NEW_ONE = 20

# Higher is better. None, for a network that could not be scored, ranks last.
Evaluate = Callable[[list[GraphConfig]], Sequence[float | None]]


class Ranked(NamedTuple):
    genome: Genome
    network: GraphConfig
    born: int
    score: float | None


class Evolution:
    def __init__(
        self, space: SearchSpaceConfig, search: SearchConfig, experts: Sequence[str], generates_last: bool, seed: int
    ) -> None:
        self._space, self._search, self._generates_last = space, search, generates_last
        self._rng = Rng(seed)
        self._breeder = Breeder(space, search, experts, self._rng)
        self._born: dict[GraphConfig, int] = {}
        self._scores: dict[GraphConfig, float | None] = {}

    def generations(self, evaluate: Evaluate) -> Iterator[list[Ranked]]:
        """Each one best first. `evaluate` gets a generation's new networks together, and none twice."""
        search = self._search
        ranked: list[Ranked] = []
        for generation in range(search.generations + 1):
            members = [(elite.genome, elite.network) for elite in ranked[: search.elites]]
            members += [self._newcomer(ranked, generation) for _ in range(search.population - len(members))]
            new = list(dict.fromkeys(network for _, network in members if network not in self._scores))
            self._scores |= zip(new, evaluate(new), strict=True)
            ranked = [Ranked(genome, own, self._born[own], self._scores[own]) for genome, own in members]
            # The sort is stable, so a newcomer must do better than an elite to pass it.
            ranked.sort(key=lambda member: math.inf if member.score is None else -member.score)
            yield ranked

    def _newcomer(self, parents: list[Ranked], generation: int) -> tuple[Genome, GraphConfig]:
        for _ in range(_TRIES_FOR_A_NEW_ONE):
            genome = self._child(parents) if parents else self._breeder.random()
            if (network := network_of(genome, self._space, self._generates_last)) not in self._born:
                self._born[network] = generation
                break
        return genome, network

    def _child(self, ranked: list[Ranked]) -> Genome:
        genome = self._winner(ranked)
        if self._rng.chance(self._search.crossover_rate):
            genome = self._breeder.cross(genome, self._winner(ranked))
        return self._breeder.mutate(genome)

    def _winner(self, ranked: list[Ranked]) -> Genome:
        return ranked[min(self._rng.below(len(ranked)) for _ in range(self._search.tournament))].genome
