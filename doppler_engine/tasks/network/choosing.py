"""The choices in a network: which nodes a router lets run, and which output a combiner returns."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence


def cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """A zero vector scores 0."""
    lengths = math.hypot(*first), math.hypot(*second)
    if not all(lengths):
        return 0.0
    return math.fsum(a / lengths[0] * (b / lengths[1]) for a, b in zip(first, second, strict=True))


def nearest(similarities: Mapping[str, float], top_k: int) -> list[str]:
    """Highest first. Ties go to the earlier."""
    return sorted(similarities, key=lambda name: -similarities[name])[:top_k]


def elect(answers: Mapping[str, Hashable], votes: Mapping[str, float]) -> str:
    """Of the nodes whose answer has the most votes in all, the one with the most of its own. Ties go to the earlier."""
    pools: defaultdict[Hashable, list[str]] = defaultdict(list)
    for node, answer in answers.items():
        pools[answer].append(node)
    winners = max(pools.values(), key=lambda nodes: math.fsum(votes[node] for node in nodes))
    return max(winners, key=votes.__getitem__)
