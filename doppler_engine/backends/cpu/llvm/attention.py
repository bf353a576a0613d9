"""The decode and prefill attention kernels, each an online softmax over blocks of the paged KV cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from doppler_engine.arrays import round_up
from doppler_engine.backends.capacity import CacheFormat
from doppler_engine.backends.cpu.llvm.code import F32, I8, I32, I64, LANES, Array, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import exp, soft_cap
from doppler_engine.backends.cpu.llvm.rowwise import FLOAT_ELEMENTS

BLOCK = 4 * LANES  # keys. The softmax so far is scaled down whenever a block has a higher score than any before.
LOWEST = -3e38  # not minus infinity, whose difference from itself is NaN
# A head as vectors of LANES, the last padded with zeros.
Head = list[Number]


@dataclass(frozen=True)
class AttentionShape:
    head_dim: int
    group: int  # the query heads that share a key head
    tiers: tuple[tuple[CacheFormat, CacheFormat], ...]  # of keys and values, the oldest first
    is_capped: bool
    has_sinks: bool


class CachedTier:
    def __init__(self, code: Code, formats: tuple[CacheFormat, CacheFormat], width: int) -> None:
        self._slots, self.own_slots = code.takes_arrays(I64, I64)
        self._reach, self.youngest, self.window = code.takes_integers(3)
        # Readers, which take the row `slot * key_heads + head`.
        self.key, self.value = (_takes_half(code, format, width) for format in formats)

    def slot(self, owner: Number, position: Number) -> Number:
        return self._slots[owner * self._reach + position]

    def visible(self, first: Number, last: Number) -> tuple[Number, Number]:
        """The start and stop of the keys that any query from position `first` to `last` reads here."""
        return (first + 1 - self.window).at_least(0), last + 1 - self.youngest


class AttentionArguments:
    def __init__(self, code: Code, shape: AttentionShape) -> None:
        self._shape = shape
        self._rotated, self._out, self.positions, self.owners = code.takes_arrays(F32, F32, I64, I64)
        [self.key_heads] = code.takes_integers(1)
        self.scale, self._cap = code.takes_float(), code.takes_float() if shape.is_capped else None
        self._sinks = code.takes_arrays(F32)[0] if shape.has_sinks else None
        self.tiers = [CachedTier(code, formats, shape.head_dim) for formats in shape.tiers]

    def query(self, token: Number, head: Number) -> Array:
        return self._rotated.after((token * self.key_heads * (self._shape.group + 1) + head) * self._shape.head_dim)

    def result(self, token: Number, head: Number) -> Array:
        return self._out.after((token * self.key_heads * self._shape.group + head) * self._shape.head_dim)

    def capped(self, scores: Number) -> Number:
        return soft_cap(scores, self._cap) if self._cap else scores

    def before_any_key(self, head: Number, lanes: int) -> tuple[Number, Number]:
        """The initial state of the online softmax: the highest score, and the sum of the weights."""
        zeros = head.code.floats(0, lanes)
        return (zeros + self._sinks[head], zeros + 1) if self._sinks else (zeros + LOWEST, zeros)


def _takes_half(code: Code, format: CacheFormat, width: int) -> Callable[[Number], Head]:
    if format in FLOAT_ELEMENTS:
        [floats] = code.takes_arrays(FLOAT_ELEMENTS[format])
        return lambda row: [
            filled(floats.vector(row * width + start, lanes)).cast("fpext", F32) for start, lanes in head_parts(width)
        ]
    codes, scales = code.takes_arrays(I8, F32)
    return lambda row: [
        filled(_codes(codes, format, row * width + start, lanes)).cast("sitofp", F32) * scales[row]
        for start, lanes in head_parts(width)
    ]


def _codes(codes: Array, format: CacheFormat, start: Number, lanes: int) -> Number:
    if format == "int8":
        return codes.vector(start, lanes)
    pairs = filled(codes.vector(start // 2, lanes // 2))
    return (pairs << 4 >> 4).pick((lane // 2 + lane % 2 * LANES for lane in range(LANES)), pairs >> 4)


def head_parts(width: int) -> Iterator[tuple[int, int]]:
    return ((start, min(LANES, width - start)) for start in range(0, width, LANES))


def filled(part: Number) -> Number:
    return part.parts(LANES)[0]


class _DecodeQuery:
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
    """A work item is one KV head of one token. A vector holds part of a head. Blocks start at a query's first key."""
    operands, rows = AttentionArguments(code, shape), code.scratch(I64, BLOCK)
    token, head = code.item // operands.key_heads, code.item % operands.key_heads
    own, owner = operands.positions[token], operands.owners[token]
    queries = [
        _DecodeQuery(code, operands, token, head * shape.group + each, shape.head_dim) for each in range(shape.group)
    ]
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


class _PrefillTile:
    """Consecutive tokens of one sequence, for one query head."""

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
        """Updates the online softmax with a block of keys. Returns the factor that rescales the earlier sums."""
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
        """A small matmul: several weighted sums of `vectors`, each with another row or column of the block."""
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
    """A work item is a tile. The last argument lists each tile's first token, and then the number of tokens.

    Each lane of a vector is a query, and blocks start at multiples of their size. A masked key adds an exact zero,
    so a query's bits do not depend on the others in its tile.
    """
    tile = _PrefillTile(code, shape, lanes)
    tile.begin()
    for tier in tile.operands.tiers:
        tile.attend(tier)
    tile.finish()
