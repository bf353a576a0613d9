"""The norm, gate and RoPE kernels. A work item is one token."""

from collections.abc import Callable
from typing import Any, Literal

from doppler_engine.backends.cpu.cache import F16_OVERFLOW
from doppler_engine.backends.cpu.llvm.code import F16, F32, I64, LANES, Array, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import times_sigmoid
from doppler_engine.backends.cpu.rowwise import GELU_CUBIC, GELU_LINEAR

NormKind = Literal["rms", "layer"]
Pairing = Literal["halves", "neighbours"]
FLOAT_ELEMENTS: dict[str, Any] = {"f16": F16, "f32": F32}


def normalize(code: Code, kind: NormKind) -> None:
    x, out = code.takes_arrays(F32, F32)
    [width] = code.takes_integers(1)
    _takes_norm(code, kind)(x.after(code.item * width), out.after(code.item * width), width)


def _takes_norm(code: Code, kind: NormKind) -> Callable[[Array, Array, Number], None]:
    """Declares a norm's arguments (the gains followed by any bias, then eps), and returns its emitter."""
    [gains], eps = code.takes_arrays(F32), code.takes_float()

    def normalize_row(x: Array, out: Array, width: Number) -> None:
        def mean(term: Callable[[Number], Number]) -> Number:
            sums = {lanes: Variable(code.floats(0, lanes)) for lanes in (LANES, 1)}
            for index, lanes in code.across(width):
                sums[lanes].now += term(x.vector(index, lanes))
            return (sums[LANES].now.sum() + sums[1].now) / width.cast("sitofp", F32)

        centre = mean(lambda value: value) if kind == "layer" else 0
        variance = mean(lambda value: (value - centre) * (value - centre))
        spread = Number(code, code.call("llvm.sqrt.f32", F32, (variance + eps).value))
        for index, lanes in code.across(width):
            y = (x.vector(index, lanes) - centre) / spread * gains.vector(index, lanes)
            out[index] = y + gains.vector(width + index, lanes) if kind == "layer" else y

    return normalize_row


def gate(code: Code, function: str) -> None:
    x, out = code.takes_arrays(F32, F32)
    [width] = code.takes_integers(1)
    settings = [code.takes_float(), code.takes_float()] if function == "clamped_swiglu" else []
    for index, lanes in code.across(width):
        opening, up = (x.vector((code.item * 2 + half) * width + index, lanes) for half in (0, 1))
        if settings:
            alpha, limit = settings
            opening, up = opening.at_most(limit), up.at_least(limit * -1).at_most(limit) + 1
            slope = opening * alpha
        else:
            slope = opening if function == "silu" else opening * fma(opening * opening, GELU_CUBIC, GELU_LINEAR)
        out[code.item * width + index] = times_sigmoid(opening, slope) * up


def rope_and_cache(code: Code, norm: NormKind | None, pairing: Pairing | None, cache_format: str) -> None:
    x, out, slots, positions = code.takes_arrays(F32, F32, I64, I64)
    keys, values = code.takes_arrays(*[FLOAT_ELEMENTS[cache_format]] * 2)
    x_width, query_width, key_width, head_dim = code.takes_integers(4)
    both = query_width + key_width
    x, out = x.after(code.item * x_width), out.after(code.item * both)
    if norm:
        for first, stop in ((code.integer(0), query_width), (query_width, both)):
            normalize_head = _takes_norm(code, norm)
            for head in code.range(first, stop, head_dim):
                normalize_head(x.after(head), out.after(head), head_dim)
    else:
        for index, lanes in code.across(both):
            out[index] = x.vector(index, lanes)
    if pairing:
        [table], [pairs] = code.takes_arrays(F32), code.takes_integers(1)
        for head in code.range(0, both, head_dim):
            _rotate(code, out.after(head), table.after(positions[code.item] * pairs * 2), pairs, pairing)
    for index, lanes in code.across(key_width):
        for cache, source in ((keys, out.after(query_width)), (values, x.after(both))):
            stored = source.vector(index, lanes)
            if cache_format == "f16":
                fits = stored.compare("<", F16_OVERFLOW) & stored.compare(">", -F16_OVERFLOW)
                stored = fits.choose(stored, float("nan")).cast("fptrunc", F16)
            cache[slots[code.item] * key_width + index] = stored


def _rotate(code: Code, head: Array, angles: Array, pairs: Number, pairing: Pairing) -> None:
    def evens_and_odds(array: Array, pair: Number, lanes: int) -> list[Number]:
        if lanes == 1:
            return [array[pair * 2], array[pair * 2 + 1]]
        return [array.vector(pair * 2, 2 * lanes).pick(range(odd, 2 * lanes, 2), 0) for odd in (0, 1)]

    for pair, lanes in code.across(pairs):
        cos, sin = evens_and_odds(angles, pair, lanes)
        if pairing == "halves":
            first, second = head.vector(pair, lanes), head.vector(pair + pairs, lanes)
        else:
            first, second = evens_and_odds(head, pair, lanes)
        first, second = first * cos - second * sin, second * cos + first * sin
        if pairing == "halves":
            head[pair], head[pair + pairs] = first, second
        elif lanes == 1:
            head[pair * 2], head[pair * 2 + 1] = first, second
        else:
            head[pair * 2] = first.pick((lane + half * lanes for lane in range(lanes) for half in (0, 1)), second)
