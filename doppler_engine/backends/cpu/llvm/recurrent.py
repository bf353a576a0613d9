"""The delta rule's and Mamba-2's kernels. A work item is a head of a sequence; a vector holds columns of its state."""

from collections.abc import Iterator

from doppler_engine.backends.cpu.llvm.code import F32, Array, Code, Number, Variable, fma
from doppler_engine.backends.cpu.llvm.math import inverse_root
from doppler_engine.graph.ops import UNIT_LENGTH_EPS


class _FourChains:
    """A sum over a key's elements, with a chain for each place in a quad."""

    def __init__(self, code: Code, lanes: int) -> None:
        self._chains = [Variable(code.floats(0, lanes)) for _ in range(4)]

    def add(self, place: int, a: Number, b: Number) -> None:
        self._chains[place].now = fma(a, b, self._chains[place].now)

    def total(self) -> Number:
        first, second, third, fourth = (chain.now for chain in self._chains)
        return first + second + third + fourth


def _elements(code: Code, count: int) -> Iterator[tuple[Number, int]]:
    """Each with its place in a quad."""
    for quad in code.range(0, whole := count - count % 4, 4):
        yield from ((quad + place, place) for place in range(4))
    yield from ((code.integer(whole + place), place) for place in range(count % 4))


def selective_scan(code: Code, size: int) -> None:
    x, decays, steps, state, out = code.takes_arrays(F32, F32, F32, F32, F32)
    first, stop, heads, head_dim = code.takes_integers(4)
    memory = state.after(code.item * size * head_dim)
    for token in code.range(first, stop, 1):
        row, own = x.after(token * (heads * head_dim + 2 * size)), token * heads + code.item
        b, c = row.after(heads * head_dim), row.after(heads * head_dim + size)
        for column, lanes in code.across(head_dim):
            change, answer = row.vector(code.item * head_dim + column, lanes) * steps[own], _FourChains(code, lanes)
            for element, place in _elements(code, size):
                at = element * head_dim + column
                memory[at] = kept = fma(b[element], change, memory.vector(at, lanes) * decays[own])
                answer.add(place, c[element], kept)
            out[own * head_dim + column] = answer.total()


def delta_scan(code: Code, key_dim: int) -> None:
    x, decays, strengths, state, out = code.takes_arrays(F32, F32, F32, F32, F32)
    first, stop, heads, key_heads, value_dim = code.takes_integers(5)
    memory, key_width = state.after(code.item * key_dim * value_dim), key_heads * key_dim

    def squares(head: Array) -> Number:
        chains = _FourChains(code, 1)
        for element, place in _elements(code, key_dim):
            chains.add(place, head[element], head[element])
        return chains.total() + UNIT_LENGTH_EPS

    for token in code.range(first, stop, 1):
        row, own = x.after(token * (key_width * 2 + heads * value_dim)), token * heads + code.item
        query = row.after(code.item // (heads // key_heads) * key_dim)
        key, value = query.after(key_width), row.after(key_width * 2 + code.item * value_dim)
        key_scale, query_scale = inverse_root(squares(key)), inverse_root(squares(query) * key_dim)
        for column, lanes in code.across(value_dim):
            recalled, answer = _FourChains(code, lanes), _FourChains(code, lanes)
            for element, place in _elements(code, key_dim):
                recalled.add(place, key[element], memory.vector(element * value_dim + column, lanes) * decays[own])
            change = fma(-key_scale, recalled.total(), value.vector(column, lanes)) * strengths[own] * key_scale
            for element, place in _elements(code, key_dim):
                at = element * value_dim + column
                memory[at] = kept = fma(key[element], change, memory.vector(at, lanes) * decays[own])
                answer.add(place, query[element], kept)
            out[own * value_dim + column] = answer.total() * query_scale
