"""What the two attention kernels share: their arguments, and reading the paged cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from doppler_engine.backends.capacity import CacheFormat
from doppler_engine.backends.cpu.llvm.code import F32, I8, I64, LANES, Array, Code, Number
from doppler_engine.backends.cpu.llvm.math import soft_cap
from doppler_engine.backends.cpu.llvm.rowwise import FLOAT_ELEMENTS

BLOCK = 4 * LANES  # keys. The softmax so far is scaled down whenever a block has a higher score than any before.
LOWEST = -3e38  # not minus infinity, whose difference from itself is NaN
# A head as vectors of LANES, the last filled up with zeros.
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
        # Each takes a slot times the number of key heads, plus the head.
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
        """The highest score, and the sum of the weights."""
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
