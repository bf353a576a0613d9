"""Vectors of words that hold four bytes each: their dot products and table look-ups, in this CPU's instructions."""

import operator
from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from doppler_engine.backends.cpu.llvm import jit
from doppler_engine.backends.cpu.llvm.code import I8, I16, I32, Array, Code, Number


def register_words() -> int:
    """Of the widest register in which this CPU multiplies bytes."""
    return 16 if "avx512vnni" in jit.host().features else 8 if jit.is_x86() else 4


def multiplies_unsigned() -> bool:
    """Whether a weight's byte may be anything up to 255. Other CPUs take it as signed."""
    return bool(jit.host().features & {"avx512vnni", "avxvnni"})


def _call(name: str, element: ir.IntType, *operands: Number) -> Number:
    code, first = operands[0].code, operands[0]
    result = ir.VectorType(element, first.lanes * first.element.width // element.width)
    return Number(code, code.call(name, result, *(each.value for each in operands)))


def _everywhere(word: Number, like: Number) -> Number:
    return Number(word.code, word.code.alike(word, like)[0])


def add_dots(
    starts: Sequence[Number], inputs: Sequence[Array], weights: Sequence[Sequence[Number]], bits: int
) -> list[list[Number]]:
    """The dot products of each input's words with each of the weights', added to that input's start.

    An input's bytes are signed and never -128. A weight's have so many `bits`, and each word fills a register.
    The sums advance side by side, so that no instruction waits for the one before it.
    """
    like, words = weights[0][0], range(len(weights[0]))
    sums = [[_everywhere(start, like)] * len(weights) for start in starts]
    # AVX2 first adds in 16 bits, which hold only so many products.
    step = 2 ** max(0, 7 - bits) if jit.is_x86() and not multiplies_unsigned() else 1
    for together in (words[first : first + step] for first in words[::step]):
        for source, own_sums in zip(inputs, sums, strict=True):
            spread = {word: _everywhere(source[word], like) for word in together}
            for index, own in enumerate(weights):
                own_sums[index] = _add(own_sums[index], [(own[word], spread[word]) for word in together], bits)
    return sums


def _add(total: Number, pairs: list[tuple[Number, Number]], bits: int) -> Number:
    if multiplies_unsigned():
        return _call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", I32, total, *pairs[0])
    (weights, inputs), *others = ((own.view(I8), other.view(I8)) for own, other in pairs)
    if jit.is_x86():
        if bits == 8:  # its first operand is unsigned, so the signs move to the second
            inputs = _call("llvm.x86.avx2.psign.b", I8, inputs, weights)
            weights = weights.compare("<", 0).choose(-weights, weights)
        twos = (_call("llvm.x86.avx2.pmadd.ub.sw", I16, *pair) for pair in [(weights, inputs), *others])
        short = reduce(operator.add, twos)
        return total + _call("llvm.x86.avx2.pmadd.wd", I32, short, Number(total.code, short.value.type(1)))
    if "dotprod" in jit.host().features:
        return _call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, weights, inputs)
    products = weights.cast("sext", I16) * inputs.cast("sext", I16)
    short = products.pick(range(0, 16, 2), 0) + products.pick(range(1, 16, 2), 0)
    return total + _call("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32, short)


def look_up(code: Code, table: Sequence[int], words: Number) -> Number:
    """Each byte, which is below 16, is replaced by that entry of the table."""
    width = register_words()
    name = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b", 4: "aarch64.neon.tbl1.v16i8"}[width]
    entries = Number(code, ir.Constant(ir.VectorType(I8, 4 * width), [*table] * (width // 4)))
    found = [_call(f"llvm.{name}", I8, entries, part.view(I8)).view(I32) for part in words.parts(width)]
    while len(found) > 1:
        found = [left.pick(range(2 * left.lanes), right) for left, right in zip(found[::2], found[1::2], strict=True)]
    return found[0]
