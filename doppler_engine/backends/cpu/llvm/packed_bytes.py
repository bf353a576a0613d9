"""Vectors of words that hold four bytes each: their dot products and table look-ups, in this CPU's instructions."""

import operator
from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from doppler_engine.backends.cpu.llvm import jit
from doppler_engine.backends.cpu.llvm.code import I8, I16, I32, Code, Number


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


def add_dots(start: Number, weights: Sequence[Number], inputs: Sequence[Number], bits: int) -> Number:
    """To `start`, each lane adds its words of `weights` times the scalar words `inputs`, byte by byte.

    Inputs are signed and never -128. Weights have so many `bits`, and fill one register.
    """
    total = _everywhere(start, weights[0])
    pairs = [(own, _everywhere(other, own)) for own, other in zip(weights, inputs, strict=True)]
    if multiplies_unsigned():
        for own, other in pairs:
            total = _call(f"llvm.x86.avx512.vpdpbusd.{32 * own.lanes}", I32, total, own, other)
        return total
    in_bytes = [(own.view(I8), other.view(I8)) for own, other in pairs]
    if jit.is_x86():
        return total + _avx2_dots(in_bytes, bits)
    for own, other in in_bytes:
        if "dotprod" in jit.host().features:
            total = _call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, own, other)
        else:
            products = own.cast("sext", I16) * other.cast("sext", I16)
            twos = products.pick(range(0, 16, 2), 0) + products.pick(range(1, 16, 2), 0)
            total += _call("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32, twos)
    return total


def _avx2_dots(pairs: list[tuple[Number, Number]], bits: int) -> Number:
    """It multiplies unsigned by signed bytes into sums of 16 bits, which hold only so many products."""
    if bits == 8:
        pairs = [
            (own.compare("<", 0).choose(-own, own), _call("llvm.x86.avx2.psign.b", I8, other, own))
            for own, other in pairs
        ]
    twos, together = [_call("llvm.x86.avx2.pmadd.ub.sw", I16, *pair) for pair in pairs], 2 ** max(0, 7 - bits)
    ones = Number(twos[0].code, ir.Constant(twos[0].value.type, 1))
    short = (reduce(operator.add, twos[first : first + together]) for first in range(0, len(twos), together))
    return reduce(operator.add, (_call("llvm.x86.avx2.pmadd.wd", I32, each, ones) for each in short))


def look_up(code: Code, table: Sequence[int], words: Number) -> Number:
    """Each byte, which is below 16, is replaced by that entry of the table."""
    width = register_words()
    name = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b", 4: "aarch64.neon.tbl1.v16i8"}[width]
    entries = Number(code, ir.Constant(ir.VectorType(I8, 4 * width), [*table] * (width // 4)))
    found = [_call(f"llvm.{name}", I8, entries, part.view(I8)).view(I32) for part in words.parts(width)]
    while len(found) > 1:
        found = [left.pick(range(2 * left.lanes), right) for left, right in zip(found[::2], found[1::2], strict=True)]
    return found[0]
