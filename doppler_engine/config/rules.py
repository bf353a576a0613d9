"""Kernel selection rules: the first whose conditions all hold wins."""

import operator
from collections.abc import Sequence
from typing import TypeVar

from doppler_engine.config.views import Rule

R = TypeVar("R", bound=Rule)
_OPERATORS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def first_match(rules: Sequence[R], **facts: int) -> R:
    """Validation has seen to it that conditions name known facts and that the last rule has none."""
    return next(rule for rule in rules if all(_holds(condition, facts) for condition in rule.when))


def _holds(condition: str, facts: dict[str, int]) -> bool:
    fact, comparison, bound = condition.split()
    return bool(_OPERATORS[comparison](facts[fact], int(bound)))
