"""Kernel selection rules: the first whose conditions all hold wins."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from doppler_engine.config.sections import (
    ProductRuleConfig,
    RowLanesRuleConfig,
    RowRuleConfig,
    TiledRuleConfig,
    WgslKernelsConfig,
)

R = TypeVar("R", bound=ProductRuleConfig | RowLanesRuleConfig | RowRuleConfig | TiledRuleConfig)
_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _holds(condition: str, facts: dict[str, int]) -> bool:
    fact, comparison, bound = condition.split()
    return bool(_OPERATORS[comparison](facts[fact], int(bound)))


class MatrixFacts(NamedTuple):
    inputs: int
    outputs: int
    bits: int  # of a weight, without its block's scales
    chosen: int
    experts: int

    def tokens(self, step_tokens: int) -> int:
        """For a rule, an expert's tokens are those that it would get from an even spread."""
        return -(-step_tokens * self.chosen // self.experts)

    def match(self, rules: Sequence[R], step_tokens: int) -> R:
        """Validation has seen to it that conditions name known facts and that the last rule has none."""
        facts = self._asdict() | {"tokens": self.tokens(step_tokens)}
        return next(rule for rule in rules if all(_holds(condition, facts) for condition in rule.when))


@lru_cache(maxsize=256)
def counts_by_form(
    kernels: WgslKernelsConfig, matrix: MatrixFacts, most_tokens: int
) -> dict[RowRuleConfig | TiledRuleConfig, frozenset[int]]:
    """Each form of the product that this matrix gets at some number of a step's tokens, with those numbers."""
    counts: dict[RowRuleConfig | TiledRuleConfig, set[int]] = defaultdict(set)
    for tokens in range(1, most_tokens + 1):
        if matrix.match(kernels.product, tokens).kernel == "row":
            counts[matrix.match(kernels.row_product, tokens)].add(tokens)
        else:
            counts[matrix.match(kernels.tiled_product, tokens)].add(tokens)
    return {rule: frozenset(tokens) for rule, tokens in counts.items()}
