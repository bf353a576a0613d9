"""How the logits of an ensemble's members become one row, in the terms that both backends compute with."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Strategy = Literal["weighted", "max", "mixture"]
# A GPU may read a smaller weight as 0, and a mixture would then take the log of 0.
_LEAST_WEIGHT = 1e-30


class Term(NamedTuple):
    """One member's row. Its likeliest token and that one's log-probability give the row's normaliser."""

    seat: int
    best_token: int
    best_logprob: float
    weight: float


class Merge(NamedTuple):
    """`max` and `mixture` work on log-probabilities, then go back to the first term's offset, as penalties see it."""

    strategy: Strategy
    inverse_temperature: float
    terms: list[Term]


def merge_of(strategy: Strategy, temperature: float, terms: Sequence[Term]) -> Merge:
    """The weights then add up to 1. Every strategy leaves one term as it is, but only `weighted` to the last bit."""
    total = sum(term.weight for term in terms)
    kept = [term._replace(weight=share) for term in terms if (share := term.weight / total) >= _LEAST_WEIGHT]
    return Merge(strategy if len(kept) > 1 else "weighted", 1 / temperature, kept)
