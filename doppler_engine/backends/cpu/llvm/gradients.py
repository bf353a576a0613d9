"""The heavy kernels of the backward pass. Every sum is one chain."""

from collections.abc import Callable, Iterator

from doppler_engine.artifacts.tensor import Format
from doppler_engine.backends.arithmetic import CHUNK, LOG2_E, LOWEST
from doppler_engine.backends.cpu.llvm.attention import AttentionShape, transposed
from doppler_engine.backends.cpu.llvm.code import F32, I32, I64, LANES, Array, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import exp2, reciprocal
from doppler_engine.backends.cpu.llvm.matmul import UNITS, per_unit, tile_sizes, widened
from doppler_engine.backends.cpu.llvm.quantized import PlaneReader

BLOCK_ROWS = 256  # of the left matrix, in a work item
_BLOCK_TERMS = 128  # so that a strip of the right matrix stays in the nearest cache
_TOGETHER = 4  # tokens that a tile of attention meets at once


def chain_matmul(code: Code, format: Format | None, columns: int, tile_rows: int) -> None:
    """Adds left @ right to `out`, where `left` may have any strides. `right` is panels in that `format`, or plain.

    A work item is a strip of columns for a block of rows. It copies a block of the strip at a time, and goes on with
    its chains from where the last block left them.
    """
    left, out = code.takes_arrays(F32, F32)
    row_stride, term_stride, rows, terms, strips = code.takes_integers(5)
    column, first_row = code.item % strips * columns, code.item // strips * BLOCK_ROWS
    stop, strip = (first_row + BLOCK_ROWS).at_most(rows), code.scratch(F32, _BLOCK_TERMS * columns)
    copy = _takes_panels(code, format, columns) if format else _takes_plain(code, strips * columns, columns)
    for first_term in code.range(0, terms, _BLOCK_TERMS):
        count, row = (terms - first_term).at_most(_BLOCK_TERMS), Variable(first_row)
        copy(strip, first_term, count, column)
        for size in tile_sizes(tile_rows):
            for first in code.range(row.now, stop - (size - 1), size):
                places = [(first + index) * strips * columns + column for index in range(size)]
                inputs = [left.after((first + index) * row_stride + first_term * term_stride) for index in range(size)]
                sums = [Variable(out.vector(place, columns)) for place in places]
                for term in code.range(0, count, 1):
                    vector, offset = strip.vector(term * columns, columns), term * term_stride
                    for own, total in zip(inputs, sums, strict=True):
                        total.now = fma(vector, own[offset], total.now)
                for place, total in zip(places, sums, strict=True):
                    out[place] = total.now
                row.now = first + size


# Fills a strip with so many rows of the right matrix, from a first row and column.
_Copy = Callable[[Array, Number, Number, Number], None]
# The columns of a chunk of the right matrix, for a vector of rows from one on.
_Chunks = Callable[[Number, Number], Iterator[Number]]


def _takes_plain(code: Code, width: Number, columns: int) -> _Copy:
    [right] = code.takes_arrays(F32)

    def copy(strip: Array, first: Number, count: Number, column: Number) -> None:
        for row in code.range(0, count, 1):
            strip[row * columns] = right.vector((first + row) * width + column, columns)

    return copy


def _takes_floats(code: Code, format: Format, rows: int) -> _Chunks:
    [panels], (lanes, rounds) = code.takes_arrays(UNITS[format][1]), code.takes_integers(2)
    units = CHUNK // per_unit(format)

    def inputs_of(row: Number, any_chunk: Number) -> Iterator[Number]:
        chunk = any_chunk.at_most(lanes * rounds - 1)
        start = ((row // rows * lanes + chunk % lanes) * rounds + chunk // lanes) * units * rows + row % rows
        for unit in range(units):
            yield from widened(panels.vector(start + unit * rows, LANES), format)

    return inputs_of


def _takes_planes(code: Code, format: Format, rows: int) -> _Chunks:
    reader = PlaneReader(code, format, rows, LANES)
    return lambda row, chunk: reader.chunk(reader.at(row // rows, row % rows), chunk)


def _takes_panels(code: Code, format: Format, columns: int) -> _Copy:
    """A panel has as many rows as a strip has columns."""
    inputs_of = (_takes_floats if format in UNITS else _takes_planes)(code, format, columns)

    def copy(strip: Array, first: Number, count: Number, column: Number) -> None:
        for row in code.range(0, count, LANES):
            for part in code.range(0, columns, LANES):
                chunks = ((column + part) // CHUNK + index for index in range(LANES // CHUNK))
                square = [each for chunk in chunks for each in inputs_of(first + row, chunk)]
                for index, vector in enumerate(transposed(square)):
                    strip[(row + index) * columns + part] = vector

    return copy


class _GradientTile:
    """Consecutive tokens of one head, a lane each, as queries or as keys. They meet the other kind in token order."""

    def __init__(self, code: Code, shape: AttentionShape, lanes: int, owns_keys: bool) -> None:
        self._code, self._shape, self._lanes = code, shape, lanes
        self._rotated, self._values, self._dy, self._y, self._statistics, self._out = code.takes_arrays(*[F32] * 6)
        # For each token, the first that it meets and one past the last.
        starts, stops, self._order = code.takes_arrays(I32, I32, I64)
        self._tokens, self._key_heads = code.takes_integers(2)
        self._heads = self._key_heads * shape.group
        owned = self._key_heads if owns_keys else self._heads
        self._first, self._head = code.item // owned * lanes, code.item % owned
        self._count = (self._tokens - self._first).at_most(lanes)
        self._starts, self._stops = starts.vector(self._first, lanes), stops.vector(self._first, lanes)
        self._met = starts[self._first].cast("zext", I64), stops[self._first + self._count - 1].cast("zext", I64)

    def of_queries(self) -> None:
        code, head, key_head = self._code, self._head, self._head // self._shape.group
        queries, dy, y = (self._gathered(row, head) for row in (self._query, self._slope, self._result))
        mean_slope, total, highest = (Variable(code.floats(first, self._lanes)) for first in (0, 0, LOWEST))
        for place in self._places():
            mean_slope.now = fma(dy.vector(place, self._lanes), y.vector(place, self._lanes), mean_slope.now)
        for others, meets in self._others():
            for own, is_met in zip(
                self._scores(queries, [self._key(each, key_head) for each in others]), meets, strict=True
            ):
                highest.now = highest.now.at_least(is_met.choose(own, LOWEST))
        peak, sums = highest.now.ceil(), self._zeros()
        for others, meets in self._others():
            keys, slopes = [self._key(each, key_head) for each in others], []
            pulls = self._chains(dy, [self._value(each, key_head) for each in others], None)
            for scores, pull, is_met in zip(self._scores(queries, keys), pulls, meets, strict=True):
                weights = exp2(is_met.choose(scores - peak, LOWEST))
                total.now += weights
                slopes.append(self._through_cap(weights * (pull - mean_slope.now), scores))
            self._add_products(sums, slopes, keys)
        inverse, kept = reciprocal(total.now), code.scratch(F32, 3 * self._lanes)
        for index, statistic in enumerate((peak, inverse, mean_slope.now)):
            kept[index * self._lanes] = statistic
        for lane in code.range(0, self._count, 1):
            for index in range(3):
                self._statistics[((self._first + lane) * self._heads + head) * 3 + index] = kept[
                    lane + index * self._lanes
                ]
        self._store(sums, inverse * self._shape.scale, head)

    def of_keys(self) -> None:
        code, key_head, group = self._code, self._head, self._shape.group
        keys, values = self._gathered(self._key, key_head), self._gathered(self._value, key_head)
        key_sums, value_sums = self._zeros(), self._zeros()
        for head in code.range(key_head * group, (key_head + 1) * group, 1):
            for others, meets in self._others():
                queries, dy = ([row(each, head) for each in others] for row in (self._query, self._slope))
                found = zip(others, self._scores(keys, queries), self._chains(values, dy, None), meets, strict=True)
                shares, slopes = [], []
                for other, scores, pull, is_met in found:
                    peak, inverse, mean_slope = (
                        self._statistics[(other * self._heads + head) * 3 + n] for n in range(3)
                    )
                    shares.append(exp2(is_met.choose(scores - peak, LOWEST)) * inverse)
                    slopes.append(self._through_cap(shares[-1] * (pull - mean_slope), scores))
                self._add_products(key_sums, slopes, queries)
                self._add_products(value_sums, shares, dy)
        self._store(key_sums, self._shape.scale, self._heads + key_head)
        self._store(value_sums, 1, self._heads + self._key_heads + key_head)

    def _query(self, token: Number, head: Number) -> Array:
        return self._rotated.after((token * (self._heads + self._key_heads) + head) * self._shape.head_dim)

    def _key(self, token: Number, key_head: Number) -> Array:
        return self._query(token, self._heads + key_head)

    def _value(self, token: Number, key_head: Number) -> Array:
        return self._values.after((token * self._key_heads + key_head) * self._shape.head_dim)

    def _slope(self, token: Number, head: Number) -> Array:
        return self._dy.after((token * self._heads + head) * self._shape.head_dim)

    def _result(self, token: Number, head: Number) -> Array:
        return self._y.after((token * self._heads + head) * self._shape.head_dim)

    def _places(self) -> Iterator[Number]:
        return self._code.range(0, self._shape.head_dim * self._lanes, self._lanes)

    def _zeros(self) -> Array:
        """As [element, lane]."""
        zeros = self._code.scratch(F32, self._shape.head_dim * self._lanes)
        for place in self._places():
            zeros[place] = self._code.floats(0, self._lanes)
        return zeros

    def _gathered(self, row: Callable[[Number, Number], Array], head: Number) -> Array:
        own = self._zeros()
        for lane in self._code.range(0, self._count, 1):
            source = row(self._first + lane, head)
            for element in self._code.range(0, self._shape.head_dim, 1):
                own[element * self._lanes + lane] = source[element]
        return own

    def _others(self) -> Iterator[tuple[list[Number], list[Number]]]:
        """A few tokens at a time, and which lanes meet each. One that does not adds an exact zero."""
        for first in self._code.range(*self._met, _TOGETHER):
            others = [first + index for index in range(_TOGETHER)]
            narrow = [each.cast("trunc", I32) for each in others]
            meets = [self._starts.compare("<=", each) & self._stops.compare(">", each) for each in narrow]
            yield [each.at_most(self._tokens - 1) for each in others], meets

    def _chains(self, own: Array, rows: list[Array], order: Array | None) -> list[Number]:
        sums = [Variable(self._code.floats(0, self._lanes)) for _ in rows]
        for step in self._code.range(0, self._shape.head_dim, 1):
            element = order[step] if order else step
            vector = own.vector(element * self._lanes, self._lanes)
            for row, total in zip(rows, sums, strict=True):
                total.now = fma(vector, row[element], total.now)
        return [total.now for total in sums]

    def _scores(self, own: Array, rows: list[Array]) -> list[Number]:
        return [self._shape.scores(products) for products in self._chains(own, rows, self._order)]

    def _through_cap(self, slopes: Number, scores: Number) -> Number:
        if not self._shape.cap:
            return slopes
        ratios = scores * (1 / (self._shape.cap * LOG2_E))
        return slopes * (-(ratios * ratios) + 1)

    def _add_products(self, sums: Array, factors: list[Number], rows: list[Array]) -> None:
        for element in self._code.range(0, self._shape.head_dim, 1):
            total = sums.vector(element * self._lanes, self._lanes)
            for factor, row in zip(factors, rows, strict=True):
                total = fma(factor, row[element], total)
            sums[element * self._lanes] = total

    def _store(self, sums: Array, factor: Number | float, head: Number) -> None:
        width, heads = self._shape.head_dim, self._heads + self._key_heads * 2
        for place in self._places():
            sums[place] = sums.vector(place, self._lanes) * factor
        for lane in self._code.range(0, self._count, 1):
            out = self._out.after(((self._first + lane) * heads + head) * width)
            for element in self._code.range(0, width, 1):
                out[element] = sums[element * self._lanes + lane]


def attention_gradient(code: Code, shape: AttentionShape, lanes: int, owns_keys: bool) -> None:
    """A work item is a tile. The stage of queries leaves each one's statistics for the stage of keys."""
    tile = _GradientTile(code, shape, lanes, owns_keys)
    (tile.of_keys if owns_keys else tile.of_queries)()
