"""The int8 arithmetic of docs/arithmetic.md, as a program. It differs from float32 only in its matmuls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Floats, Ints, ceil_div
from doppler_engine.artifacts.tensor import BLOCKS, Tensor
from doppler_engine.backends.arithmetic import ROUNDER, chain, fma, plus, reciprocal, times
from doppler_engine.backends.planes import INTEGER_FORMATS, LAYOUTS
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph

BLOCK = 32  # columns that share a scale
LARGEST_CODE = 127
LEAST_PEAK = 2.0**-90  # keeps a scale and its reciprocal normal
MXFP4_INTEGERS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the value of each code


def integer_weights(graph: Graph) -> dict[ops.MatMul, set[Tensor]]:
    """The matmuls that multiply in int8, each with those of its matrices that do."""
    gated, found = {op.x for op in graph.each(ops.Gate)}, {}
    for op in graph.each(ops.MatMul):
        formats = {tuple(part.weight.format for part in stack) for stack in op.stacks}
        # Kernels take rows in pairs, such as a gate's and its up row, and all experts in one format.
        pairs_span_parts = op.out in gated or any(part.outputs % 2 for part in op.stacks[0])
        if len(formats) > 1 or (pairs_span_parts and len(set(*formats)) > 1):
            continue
        if weights := {part.weight for stack in op.stacks for part in stack if part.weight.format in INTEGER_FORMATS}:
            found[op] = weights
    return found


def float_weights(graph: Graph) -> list[Tensor]:
    """The matrices that stay in float32."""
    integers = integer_weights(graph)
    parts = ((op, part) for op in graph.each(ops.MatMul) for stack in op.stacks for part in stack)
    return [part.weight for op, part in parts if part.weight not in integers.get(op, ())]


def quantize(x: Floats) -> tuple[Floats, Floats]:
    """Whole numbers as [row, block, column], and a scale for each block. The last block is padded with zeros."""
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK))).reshape(len(x), ceil_div(x.shape[1], BLOCK), BLOCK)
    scales = times(np.maximum(np.abs(blocks).max(axis=-1), LEAST_PEAK), 1 / LARGEST_CODE)
    return plus(fma(blocks, reciprocal(scales)[..., None], ROUNDER), -ROUNDER), scales


def parts(weights: Tensor) -> list[tuple[Ints, Floats]]:
    """The matrix as a sum of one or two parts: integers as [row, block, column], times a factor for each block."""
    format, (rows, columns) = weights.format, weights.shape
    layout, (values, size) = LAYOUTS[format], BLOCKS[format]
    words, minor, major = layout.split(weights.stored(0, rows).reshape(rows, -1, size))

    def fields(data: NDArray[Any] | None, dtype: str, count: int) -> NDArray[Any]:
        return np.ascontiguousarray(data).view(dtype).reshape(rows, -1, count)

    codes = fields(words, "u1", BLOCK).astype(np.int64) - layout.zero_code
    found: list[tuple[Any, Any]]
    if format == "mxfp4":
        found = [(np.take(MXFP4_INTEGERS, codes), np.ldexp(1.0, major.astype(np.int64) - 128))]
    elif format == "int4":
        scales = ((word := fields(major, "<u4", 1)) >> 4 << 4).view("<f4")
        found = [(codes, scales), (np.ones_like(codes), -scales * (word & 15))]
    elif layout.has_minimum:
        both = fields(major, "<f2", 2).repeat(values // BLOCK, axis=1).astype(np.float32) * fields(minor, "u1", 2)
        found = [(codes, both[..., 0]), (np.ones_like(codes), -both[..., 1])]
    elif layout.has_halves:
        both = fields(major, "<f2", 1).repeat(values // BLOCK, axis=1).astype(np.float32) * fields(minor, "i1", 2)
        found = [(codes * (np.arange(BLOCK) // 16 == half), both[..., half]) for half in (0, 1)]
    else:
        found = [(codes, fields(major, "<f2", 1))]
    blocks = ceil_div(columns, BLOCK)
    return [(each[:, :blocks], factors.reshape(rows, -1)[:, :blocks].astype(np.float32)) for each, factors in found]


def product(x: Floats, weights: Tensor) -> Floats:
    """x @ weights.T. A block's term is a chain over the parts, and the result is a chain over the blocks."""
    codes, scales = quantize(x)
    integers, factors = zip(*parts(weights), strict=True)
    sums = np.einsum("tbc,prbc->trbp", codes.astype(np.int64), np.stack(integers))
    return chain(chain(sums.astype(np.float32), np.stack(factors, axis=-1)), scales[:, None])
