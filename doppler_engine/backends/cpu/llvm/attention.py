"""The decode and prefill attention kernels, which merge the blocks of the paged KV cache from left to right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from doppler_engine.arrays import round_up
from doppler_engine.backends.arithmetic import BLOCK_KEYS, LOG2_E, LOWEST
from doppler_engine.backends.capacity import CacheFormat
from doppler_engine.backends.cpu.llvm.code import F32, I8, I32, I64, LANES, Array, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import exp2, power_of_two, reciprocal, soft_cap
from doppler_engine.backends.cpu.llvm.rowwise import FLOAT_ELEMENTS

# A head as vectors of LANES, the last padded with zeros.
Head = list[Number]


@dataclass(frozen=True)
class AttentionShape:
    order: tuple[int, ...]  # of a head's elements in a score
    group: int  # the query heads that share a key head
    tiers: tuple[tuple[CacheFormat, ...], ...]  # of keys and any values, the oldest first
    scale: float
    cap: float | None
    has_sinks: bool

    @property
    def head_dim(self) -> int:
        return len(self.order)

    def scores(self, products: Number) -> Number:
        """In base 2."""
        return soft_cap(products * self.scale, self.cap) * LOG2_E if self.cap else products * (self.scale * LOG2_E)


class CachedTier:
    def __init__(self, code: Code, formats: tuple[CacheFormat, ...], width: int) -> None:
        self._slots, self.own_slots = code.takes_arrays(I64, I64)
        self._reach, self.youngest, self.window = code.takes_integers(3)
        # Readers, which take the row `slot * key_heads + head`.
        halves = [_takes_half(code, format, width) for format in formats]
        self.key, self.value = halves[0], halves[-1]

    def slot(self, owner: Number, position: Number) -> Number:
        return self._slots[owner * self._reach + position]

    def visible(self, first: Number, last: Number) -> tuple[Number, Number]:
        """The start and stop of the keys that any query from position `first` to `last` reads here."""
        return (first + 1 - self.window).at_least(0), last + 1 - self.youngest


class AttentionArguments:
    def __init__(self, code: Code, shape: AttentionShape) -> None:
        self.shape = shape
        self._rotated, self._out, self.positions, self.owners = code.takes_arrays(F32, F32, I64, I64)
        [self.key_heads] = code.takes_integers(1)
        self._sinks = code.takes_arrays(F32)[0] if shape.has_sinks else None
        self.tiers = [CachedTier(code, formats, shape.head_dim) for formats in shape.tiers]

    def query(self, token: Number, head: Number) -> Array:
        return self._rotated.after((token * self.key_heads * (self.shape.group + 1) + head) * self.shape.head_dim)

    def result(self, token: Number, head: Number) -> Array:
        return self._out.after((token * self.key_heads * self.shape.group + head) * self.shape.head_dim)

    def softmax(self, head: Number, lanes: int) -> "_Softmax":
        """Before any key."""
        zeros = head.code.floats(0, lanes)
        if not self._sinks:
            return _Softmax(zeros + LOWEST, zeros)
        score = (zeros + self._sinks[head]) * LOG2_E
        return _Softmax(score.ceil(), exp2(score - score.ceil()))


class _Softmax:
    """Its peak is a whole number, and all sums are relative to 2^peak."""

    def __init__(self, peak: Number, total: Number) -> None:
        self._peak, self.total = Variable(peak), Variable(total)

    def merge(self, peak: Number, total: Number) -> Callable[[Number, Number], Number]:
        """Takes in a block. Returns what merges the block's sum of some values into the sum so far."""
        joint = self._peak.now.at_least(peak)
        kept, added = power_of_two(self._peak.now - joint), power_of_two(peak - joint)

        def merged(so_far: Number, own: Number) -> Number:
            return fma(so_far, kept, own * added)

        self._peak.now, self.total.now = joint, merged(self.total.now, total)
        return merged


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
        self.query, self._out = operands.query(token, head), operands.result(token, head)
        self.weights, self._softmax = code.scratch(F32, BLOCK_KEYS), operands.softmax(head, 1)
        self._sums = [Variable(code.floats(0, LANES)) for _ in self._parts]

    def weigh(self, count: Number) -> None:
        """Turns the block's products with its keys into weights."""
        is_key = self._code.counting(BLOCK_KEYS).compare("<", count.cast("trunc", I32))
        scores = is_key.choose(self._operands.shape.scores(self.weights.vector(0, BLOCK_KEYS)), LOWEST)
        self._block_peak = scores.fold(Number.at_least).ceil()
        self.weights[0] = exp2(scores - self._block_peak)
        self._block_total = Variable(self._code.floats(0, 1))
        self._block_sums = [Variable(self._code.floats(0, LANES)) for _ in self._parts]

    def meet_value(self, place: Number, value: Head) -> None:
        self._block_total.now += self.weights[place]
        for total, part in zip(self._block_sums, value, strict=True):
            total.now = fma(part, self.weights[place], total.now)

    def end_block(self) -> None:
        merged = self._softmax.merge(self._block_peak, self._block_total.now)
        for total, own in zip(self._sums, self._block_sums, strict=True):
            total.now = merged(total.now, own.now)

    def finish(self) -> None:
        for (start, lanes), total in zip(self._parts, self._sums, strict=True):
            self._out[start] = (total.now * reciprocal(self._softmax.total.now)).pick(range(lanes), 0)


def decode_attention(code: Code, shape: AttentionShape) -> None:
    """A work item is one KV head of one token. A vector holds several keys' scores, or part of a head's values."""
    operands, stride = AttentionArguments(code, shape), round_up(shape.head_dim, LANES)
    token, head = code.item // operands.key_heads, code.item % operands.key_heads
    own, owner = operands.positions[token], operands.owners[token]
    rows, keys, across = code.scratch(I64, BLOCK_KEYS), *(code.scratch(F32, n * stride) for n in (BLOCK_KEYS, LANES))
    queries = [
        _DecodeQuery(code, operands, token, head * shape.group + each, shape.head_dim) for each in range(shape.group)
    ]
    oldest = operands.tiers[0].visible(own, own)[0]
    for block in code.range(oldest - oldest % BLOCK_KEYS, own + 1, BLOCK_KEYS):
        # Places count the block's visible keys.
        start, stop = block.at_least(oldest), (block + BLOCK_KEYS).at_most(own + 1)
        spans = [(tier, *tier.visible(own, own)) for tier in operands.tiers]
        for tier, first, end in spans:
            for position in code.range(first.at_least(start), end.at_most(stop), 1):
                # A drafted sibling's own slot is not in the page table.
                slot = position.compare("==", own).choose(tier.own_slots[token], tier.slot(owner, position))
                rows[position - start] = row = slot * operands.key_heads + head
                for index, part in enumerate(tier.key(row)):
                    keys[(position - start) * stride + index * LANES] = part
        for place in code.range(0, stop - start, LANES):
            for element in code.range(0, stride, LANES):
                square = [keys.vector((place + key) * stride + element, LANES) for key in range(LANES)]
                for index, column in enumerate(transposed(square)):
                    across[(element + index) * LANES] = column
            products = [code.floats(0, LANES)] * shape.group
            for each in shape.order:
                column = across.vector(each * LANES, LANES)
                products = [fma(column, one.query[each], total) for one, total in zip(queries, products, strict=True)]
            for query, total in zip(queries, products, strict=True):
                query.weights[place] = total
        for query in queries:
            query.weigh(stop - start)
        for tier, first, end in spans:
            for place in code.range(first.at_least(start) - start, end.at_most(stop) - start, 1):
                value = tier.value(rows[place])
                for query in queries:
                    query.meet_value(place, value)
        for query in queries:
            query.end_block()
    for query in queries:
        query.finish()


def transposed(rows: list[Number]) -> list[Number]:
    for _ in range(LANES.bit_length() - 1):
        pairs = list(zip(rows[::2], rows[1::2], strict=True))
        rows = [left.pick(range(odd, 2 * LANES, 2), right) for odd in (0, 1) for left, right in pairs]
    return rows


class _PrefillTile:
    """Consecutive tokens of one sequence, for one query head."""

    def __init__(self, code: Code, shape: AttentionShape, lanes: int) -> None:
        self._code, self._width, self._lanes = code, shape.head_dim, lanes
        self.operands = operands = AttentionArguments(code, shape)
        (starts, self._order), heads = code.takes_arrays(I64, I64), operands.key_heads * shape.group
        number, self._head = code.item // heads, code.item % heads
        self._key_head, self._first_token = self._head // shape.group, starts[number]
        self._tokens = starts[number + 1] - self._first_token
        self._stride, self._together = round_up(self._width, LANES), lanes // 4
        # As [element, query], but the weights as [key, query] and the block of keys or values as [key, element].
        self._queries, self._sums, self._block_sums = (code.scratch(F32, self._stride * lanes) for _ in range(3))
        self._weights, self._block = code.scratch(F32, BLOCK_KEYS * lanes), code.scratch(F32, BLOCK_KEYS * self._stride)
        self._softmax = operands.softmax(self._head, lanes)
        self._position, self._owner = operands.positions[self._first_token], operands.owners[self._first_token]

    def begin(self) -> None:
        code, operands = self._code, self.operands
        for element in code.range(0, self._stride, 1):
            self._queries[element * self._lanes] = self._sums[element * self._lanes] = code.floats(0, self._lanes)
        for lane in code.range(0, self._tokens, 1):
            query = operands.query(self._first_token + lane, self._head)
            for element in code.range(0, self._width, 1):
                self._queries[element * self._lanes + lane] = query[self._order[element]]

    def attend(self) -> None:
        oldest = self.operands.tiers[0].visible(self._position, self._position)[0]
        for start in self._code.range(oldest - oldest % BLOCK_KEYS, self._position + self._tokens, BLOCK_KEYS):
            self._take_block(start, (self._position + self._tokens - start).at_most(BLOCK_KEYS))

    def _take_block(self, start: Number, count: Number) -> None:
        code, lanes = self._code, self._lanes
        peak, total = Variable(code.floats(LOWEST, lanes)), Variable(code.floats(0, lanes))
        for key in code.range(0, BLOCK_KEYS, 1):
            self._weights[key * lanes] = peak.now
        for tier in self._tiers_in(start, lambda tier: tier.key):
            for key in code.range(0, count, self._together):
                sums = [Variable(code.floats(0, lanes)) for _ in range(self._together)]
                for step in code.range(0, self._width, 1):
                    own = self._block.after(key * self._stride + self._order[step])
                    _add_products(sums, self._queries.vector(step * lanes, lanes), own, self._stride)
                for index, products in enumerate(sums):
                    earlier, found = self._weights.vector((key + index) * lanes, lanes), products.now
                    scores = self._sees(tier, start + key + index).choose(self.operands.shape.scores(found), earlier)
                    self._weights[(key + index) * lanes], peak.now = scores, peak.now.at_least(scores)
        # A query that sees none of the block must give its keys no weight.
        offset = peak.now.compare("==", LOWEST).choose(0, peak.now.ceil())
        for key in code.range(0, count, 1):
            self._weights[key * lanes] = weights = exp2(self._weights.vector(key * lanes, lanes) - offset)
            total.now += weights
        self._sum_values(start, count)
        merged = self._softmax.merge(peak.now.ceil(), total.now)
        for place in code.range(0, self._width * lanes, lanes):
            self._sums[place] = merged(self._sums.vector(place, lanes), self._block_sums.vector(place, lanes))

    def _sum_values(self, start: Number, count: Number) -> None:
        """Tiers come oldest first, so each query meets its keys in the order of their positions."""
        code, lanes = self._code, self._lanes
        for place in code.range(0, self._stride * lanes, lanes):
            self._block_sums[place] = code.floats(0, lanes)
        for tier in self._tiers_in(start, lambda tier: tier.value):
            for element in code.range(0, self._width, self._together):
                places = [(element + index) * lanes for index in range(self._together)]
                sums = [Variable(self._block_sums.vector(place, lanes)) for place in places]
                for key in code.range(0, count, 1):
                    weights = self._weights.vector(key * lanes, lanes)
                    if len(self.operands.tiers) > 1:
                        weights = self._sees(tier, start + key).choose(weights, 0)
                    _add_products(sums, weights, self._block.after(key * self._stride + element), 1)
                for place, total in zip(places, sums, strict=True):
                    self._block_sums[place] = total.now

    def _tiers_in(
        self, start: Number, reader: Callable[[CachedTier], Callable[[Number], Head]]
    ) -> Iterator[CachedTier]:
        """Each tier of which a query reads some of this block, once the block is loaded from it."""
        for tier in self.operands.tiers:
            first, stop = tier.visible(self._position, self._position + self._tokens - 1)
            with self._code.when(first.at_least(start).compare("<", stop.at_most(start + BLOCK_KEYS))):
                for place in self._code.range(0, BLOCK_KEYS, 1):
                    # Other slots may hold anything, so the nearest visible one stands in for them.
                    slot = tier.slot(self._owner, (start + place).at_least(first).at_most(stop - 1))
                    for index, part in enumerate(reader(tier)(slot * self.operands.key_heads + self._key_head)):
                        self._block[place * self._stride + index * LANES] = part
                yield tier

    def _sees(self, tier: CachedTier, key: Number) -> Number:
        ages = self._code.counting(self._lanes) + (self._position - key).cast("trunc", I32)
        youngest, window = (bound.cast("trunc", I32) for bound in (tier.youngest, tier.window))
        return ages.compare(">=", youngest) & ages.compare("<", window)

    def finish(self) -> None:
        code, lanes = self._code, self._lanes
        inverse = reciprocal(self._softmax.total.now)
        for element in code.range(0, self._width, 1):
            self._sums[element * lanes] = self._sums.vector(element * lanes, lanes) * inverse
        for lane in code.range(0, self._tokens, 1):
            out = self.operands.result(self._first_token + lane, self._head)
            for element in code.range(0, self._width, 1):
                out[element] = self._sums[element * lanes + lane]


def _add_products(sums: list[Variable], vector: Number, scalars: Array, stride: int) -> None:
    for index, total in enumerate(sums):
        total.now = fma(vector, scalars[index * stride], total.now)


def prefill_attention(code: Code, shape: AttentionShape, lanes: int) -> None:
    """A work item is a tile. The last arguments are each tile's first token and then the end, and the `order`.

    Each lane of a vector is a query, and blocks start at multiples of their size. A masked key adds an exact zero,
    so a query's bits do not depend on the others in its tile.
    """
    tile = _PrefillTile(code, shape, lanes)
    tile.begin()
    tile.attend()
    tile.finish()
