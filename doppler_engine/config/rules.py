"""Kernel selection rules: the first whose conditions all hold wins."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

from doppler_engine.config.views import Rule

R = TypeVar("R", bound=Rule)
_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def first_match(rules: Sequence[R], **facts: int) -> R:
    """Validation has seen to it that conditions name known facts and that the last rule has none."""
    return next(rule for rule in rules if all(_holds(condition, facts) for condition in rule.when))


def _holds(condition: str, facts: dict[str, int]) -> bool:
    fact, comparison, bound = condition.split()
    return bool(_OPERATORS[comparison](facts[fact], int(bound)))


@lru_cache(maxsize=256)
def counts_by_rule(
    rules: tuple[Any, ...], inputs: int, outputs: int, most_tokens: int, chosen: int, experts: int
) -> dict[Any, frozenset[int]]:
    """Each rule that wins for this matrix at some number of a step's tokens, with those numbers.

    For a rule, an expert's tokens are those that it would get from an even spread.
    """
    counts = defaultdict(set)
    for tokens in range(1, most_tokens + 1):
        counts[first_match(rules, inputs=inputs, outputs=outputs, tokens=-(-tokens * chosen // experts))].add(tokens)
    return {rule: frozenset(tokens) for rule, tokens in counts.items()}
