"""The norm, gate and RoPE kernels. A work item is one token."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.backends.cpu.cache import F16_OVERFLOW
from doppler_engine.backends.cpu.llvm import math
from doppler_engine.backends.cpu.llvm.code import F16, F32, I64, Array, Code, Number, fma
from doppler_engine.graph.parts import Activation, ClampedSwiGlu, Norm

Pairing = Literal["halves", "neighbours"]
FLOAT_ELEMENTS: dict[str, Any] = {"f16": F16, "f32": F32}


class NormShape(NamedTuple):
    width: int
    is_layer_norm: bool


def norm_shape(norm: Norm) -> NormShape:
    return NormShape(norm.gain.shape[0], norm.bias is not None)


def norm_arguments(norm: Norm) -> tuple[Floats, float]:
    return np.concatenate([norm.gains(), norm.bias.whole()]) if norm.bias else norm.gains(), norm.eps


def normalize(code: Code, shape: NormShape) -> None:
    x, out = code.takes_arrays(F32, F32)
    _takes_norm(code, shape)(x.after(code.item * shape.width), out.after(code.item * shape.width))


def _takes_norm(code: Code, shape: NormShape) -> Callable[[Array, Array], None]:
    """Declares the `norm_arguments`, and returns the norm's emitter."""
    [gains], eps, width = code.takes_arrays(F32), code.takes_float(), shape.width

    def normalize_row(x: Array, out: Array) -> None:
        centre = math.dot(code, width, lambda column: (x[column], 1)) * (1 / width) if shape.is_layer_norm else 0
        squares = math.dot(code, width, lambda column: (x[column] - centre, x[column] - centre))
        scale = math.inverse_root(fma(squares, 1 / width, eps))
        for index, lanes in code.across(code.integer(width)):
            y = (x.vector(index, lanes) - centre) * scale * gains.vector(index, lanes)
            out[index] = y + gains.vector(index + width, lanes) if shape.is_layer_norm else y

    return normalize_row


def gate(code: Code, function: Activation | ClampedSwiGlu) -> None:
    x, out = code.takes_arrays(F32, F32)
    [width] = code.takes_integers(1)
    for index, lanes in code.across(width):
        opening, up = (x.vector((code.item * 2 + half) * width + index, lanes) for half in (0, 1))
        if function.name == "clamped_swiglu":
            held, up = opening.at_most(function.limit), up.at_least(-function.limit).at_most(function.limit) + 1
            active = math.times_sigmoid(held, held * function.alpha)
        else:
            active = math.ACTIVATIONS[function.name](opening)
        out[code.item * width + index] = active * up


def rope_and_cache(code: Code, norm: NormShape | None, pairing: Pairing | None, cache_format: str, halves: int) -> None:
    """Of the keys and the values, it writes the first `halves`."""
    x, out, slots, positions = code.takes_arrays(F32, F32, I64, I64)
    keys, values = code.takes_arrays(*[FLOAT_ELEMENTS[cache_format]] * 2)
    x_width, query_width, key_width, head_dim = code.takes_integers(4)
    both = query_width + key_width
    x, out = x.after(code.item * x_width), out.after(code.item * both)
    if norm:
        for first, stop in ((code.integer(0), query_width), (query_width, both)):
            normalize_head = _takes_norm(code, norm)
            for head in code.range(first, stop, head_dim):
                normalize_head(x.after(head), out.after(head))
    else:
        for index, lanes in code.across(both):
            out[index] = x.vector(index, lanes)
    if pairing:
        [table], [pairs] = code.takes_arrays(F32), code.takes_integers(1)
        for head in code.range(0, both, head_dim):
            _rotate(code, out.after(head), table.after(positions[code.item] * pairs * 2), pairs, pairing)
    for index, lanes in code.across(key_width):
        for cache, source in ((keys, out.after(query_width)), (values, x.after(both)))[:halves]:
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
