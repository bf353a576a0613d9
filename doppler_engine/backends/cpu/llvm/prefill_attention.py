"""Attention for prompt tokens. Each lane of a vector is a query, and blocks start at multiples of their size.

A key that a query does not see adds an exact zero, so the other queries of its tile leave its bits alone.
"""

import math
from collections.abc import Callable

from doppler_engine.arrays import round_up
from doppler_engine.backends.cpu.llvm.attention import BLOCK, AttentionArguments, AttentionShape, CachedTier, Head
from doppler_engine.backends.cpu.llvm.code import F32, I32, I64, LANES, Array, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import exp


class _Tile:
    """Some tokens of one sequence, and one of their query heads."""

    def __init__(self, code: Code, shape: AttentionShape, lanes: int) -> None:
        self._code, self._width, self._lanes = code, shape.head_dim, lanes
        self.operands = operands = AttentionArguments(code, shape)
        [starts], heads = code.takes_arrays(I64), operands.key_heads * shape.group
        number, self._head = code.item // heads, code.item % heads
        self._key_head, self._first_token = self._head // shape.group, starts[number]
        self._tokens = starts[number + 1] - self._first_token
        self._stride, self._together = round_up(self._width, LANES), lanes // 4
        # As [element, query], but the weights as [key, query] and the block of keys or values as [key, element].
        self._queries, self._sums = (code.scratch(F32, self._stride * lanes) for _ in range(2))
        self._weights, self._block = code.scratch(F32, BLOCK * lanes), code.scratch(F32, BLOCK * self._stride)
        self._peak, self._total = map(Variable, operands.before_any_key(self._head, lanes))

    def begin(self) -> None:
        code, operands = self._code, self.operands
        for element in code.range(0, self._stride, 1):
            self._queries[element * self._lanes] = self._sums[element * self._lanes] = code.floats(0, self._lanes)
        for lane in code.range(0, self._tokens, 1):
            query = operands.query(self._first_token + lane, self._head)
            for element in code.range(0, self._width, 1):
                self._queries[element * self._lanes + lane] = query[element] * operands.scale

    def attend(self, tier: CachedTier) -> None:
        code, operands = self._code, self.operands
        position, owner = operands.positions[self._first_token], operands.owners[self._first_token]
        first, stop = tier.visible(position, position + self._tokens - 1)

        def load(start: Number, read: Callable[[Number], Head]) -> None:
            """Other slots may hold anything, so the nearest visible one stands in for them."""
            for place in code.range(0, BLOCK, 1):
                slot = tier.slot(owner, (start + place).at_least(first).at_most(stop - 1))
                for index, part in enumerate(read(slot * operands.key_heads + self._key_head)):
                    self._block[place * self._stride + index * LANES] = part

        for start in code.range(first - first % BLOCK, stop, BLOCK):
            count = (stop - start).at_most(BLOCK)
            load(start, tier.key)
            kept = self._weigh(tier, position - start, count)
            load(start, tier.value)
            self._add_values(kept, count)

    def _weigh(self, tier: CachedTier, first_age: Number, count: Number) -> Number:
        """Gives the share of the earlier weights that is kept."""
        code, lanes, peak = self._code, self._lanes, Variable(self._peak.now)
        for key in code.range(0, count, self._together):
            zeros = [code.floats(0, lanes)] * self._together
            scores = self._chains(zeros, self._queries, self._width, self._block.after(key * self._stride), across=True)
            for index, score in enumerate(scores):
                ages = code.counting(lanes) + (first_age - key - index).cast("trunc", I32)
                youngest, window = (bound.cast("trunc", I32) for bound in (tier.youngest, tier.window))
                is_seen = ages.compare(">=", youngest) & ages.compare("<", window)
                self._weights[(key + index) * lanes] = score = is_seen.choose(self.operands.capped(score), -math.inf)
                peak.now = peak.now.at_least(score)
        kept, added = exp(self._peak.now - peak.now), Variable(code.floats(0, lanes))
        for key in code.range(0, count, 1):
            self._weights[key * lanes] = weight = exp(self._weights.vector(key * lanes, lanes) - peak.now)
            added.now += weight
        self._peak.now, self._total.now = peak.now, fma(self._total.now, kept, added.now)
        return kept

    def _add_values(self, kept: Number, count: Number) -> None:
        for element in self._code.range(0, self._width, self._together):
            places = [(element + index) * self._lanes for index in range(self._together)]
            earlier = [self._sums.vector(place, self._lanes) * kept for place in places]
            sums = self._chains(earlier, self._weights, count, self._block.after(element), across=False)
            for place, total in zip(places, sums, strict=True):
                self._sums[place] = total

    def _chains(
        self, firsts: list[Number], vectors: Array, length: Number | int, scalars: Array, *, across: bool
    ) -> list[Number]:
        """Adds up `vectors` several times over, each time weighted by another row of the block, or another column."""
        sums = [Variable(first) for first in firsts]
        for step in self._code.range(0, length, 1):
            vector = vectors.vector(step * self._lanes, self._lanes)
            for index, total in enumerate(sums):
                scalar = scalars[step + index * self._stride if across else step * self._stride + index]
                total.now = fma(vector, scalar, total.now)
        return [total.now for total in sums]

    def finish(self) -> None:
        code, lanes = self._code, self._lanes
        for element in code.range(0, self._width, 1):
            self._sums[element * lanes] = self._sums.vector(element * lanes, lanes) / self._total.now
        for lane in code.range(0, self._tokens, 1):
            out = self.operands.result(self._first_token + lane, self._head)
            for element in code.range(0, self._width, 1):
                out[element] = self._sums[element * lanes + lane]


def prefill_attention(code: Code, shape: AttentionShape, lanes: int) -> None:
    """An item is a tile. The last argument is the first token of each, and then the number of tokens."""
    tile = _Tile(code, shape, lanes)
    tile.begin()
    for tier in tile.operands.tiers:
        tile.attend(tier)
    tile.finish()
