"""Agreement-based ensembling: each token's weights follow from what the members find likeliest."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

# A member that does not list the agreed token keeps this much of a say.
_LEAST_WEIGHT = 1e-4


class Agreed(TypedDict):
    token_id: int
    agreement: float
    weights: list[float]


def agree(lists: Sequence[Mapping[int, float]], min_agreement: float) -> Agreed:
    """Each member lists its likeliest tokens, best first, with their probabilities."""
    listed: defaultdict[int, list[float]] = defaultdict(list)
    for own in lists:
        for token, probability in own.items():
            listed[token].append(probability)
    agreed = max(listed, key=lambda token: (len(listed[token]), math.fsum(listed[token])))
    agreement = len(listed[agreed]) / len(lists)
    weights = [max(own.get(agreed, 0.0), _LEAST_WEIGHT) if agreement >= min_agreement else 1.0 for own in lists]
    total = math.fsum(weights)
    return Agreed(token_id=agreed, agreement=agreement, weights=[weight / total for weight in weights])
