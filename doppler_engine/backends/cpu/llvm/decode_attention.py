"""Attention for generated tokens. A vector holds a part of a head, and blocks start at a query's first key."""

import math

from doppler_engine.backends.cpu.llvm.attention import (
    BLOCK,
    AttentionArguments,
    AttentionShape,
    Head,
    filled,
    head_parts,
)
from doppler_engine.backends.cpu.llvm.code import F32, I32, I64, LANES, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import exp


class _Query:
    def __init__(self, code: Code, operands: AttentionArguments, token: Number, head: Number, width: int) -> None:
        self._code, self._operands, self._parts = code, operands, list(head_parts(width))
        query, self._out = operands.query(token, head), operands.result(token, head)
        self._head = [filled(query.vector(start, lanes)) * operands.scale for start, lanes in self._parts]
        self._products, self._weights = code.scratch(F32, BLOCK * LANES), code.scratch(F32, BLOCK)
        self._peak, self._total = map(Variable, operands.before_any_key(head, 1))
        self._sums = [Variable(code.floats(0, LANES)) for _ in self._parts]

    def meet_key(self, place: Number, key: Head) -> None:
        products = self._head[0] * key[0]
        for own, other in zip(self._head[1:], key[1:], strict=True):
            products = fma(own, other, products)
        self._products[place * LANES] = products

    def weigh(self, count: Number) -> None:
        for first in self._code.range(0, count, LANES):
            self._weights[first] = _sums([self._products.vector((first + key) * LANES, LANES) for key in range(LANES)])
        is_key = self._code.counting(BLOCK).compare("<", count.cast("trunc", I32))
        scores = is_key.choose(self._operands.capped(self._weights.vector(0, BLOCK)), -math.inf)
        peak = self._peak.now.at_least(scores.fold(Number.at_least))
        weights, kept = exp(scores - peak), exp(self._peak.now - peak)
        self._weights[0], self._peak.now, self._total.now = weights, peak, fma(self._total.now, kept, weights.sum())
        for total in self._sums:
            total.now *= kept

    def meet_value(self, place: Number, value: Head) -> None:
        for total, part in zip(self._sums, value, strict=True):
            total.now = fma(part, self._weights[place], total.now)

    def finish(self) -> None:
        for (start, lanes), total in zip(self._parts, self._sums, strict=True):
            self._out[start] = (total.now / self._total.now).pick(range(lanes), 0)


def decode_attention(code: Code, shape: AttentionShape) -> None:
    """An item is one key head of one token."""
    operands, rows = AttentionArguments(code, shape), code.scratch(I64, BLOCK)
    token, head = code.item // operands.key_heads, code.item % operands.key_heads
    own, owner = operands.positions[token], operands.owners[token]
    queries = [_Query(code, operands, token, head * shape.group + each, shape.head_dim) for each in range(shape.group)]
    for tier in operands.tiers:
        first, stop = tier.visible(own, own)
        for start in code.range(first, stop, BLOCK):
            count = (stop - start).at_most(BLOCK)
            for place in code.range(0, count, 1):
                # A drafted sibling's own slot is not in the page table.
                slot = (start + place).compare("==", own).choose(tier.own_slots[token], tier.slot(owner, start + place))
                rows[place] = slot * operands.key_heads + head
                key = tier.key(rows[place])
                for query in queries:
                    query.meet_key(place, key)
            for query in queries:
                query.weigh(count)
            for place in code.range(0, count, 1):
                value = tier.value(rows[place])
                for query in queries:
                    query.meet_value(place, value)
    for query in queries:
        query.finish()


def _sums(vectors: list[Number]) -> Number:
    """A lane for each vector's sum. Adding up LANES of them together takes a third of the work."""
    if len(vectors) == 1:
        return vectors[0]
    left, right = _sums(vectors[: len(vectors) // 2]), _sums(vectors[len(vectors) // 2 :])
    return left.pick(range(0, 2 * LANES, 2), right) + left.pick(range(1, 2 * LANES, 2), right)
