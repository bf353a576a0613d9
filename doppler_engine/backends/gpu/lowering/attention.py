"""Lowering RoPE, writes to the KV cache, and attention."""

from itertools import starmap
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.arithmetic import BLOCK_KEYS
from doppler_engine.backends.gpu.dispatch import Dispatch, StepShape, working_buffer
from doppler_engine.backends.gpu.lowering.context import Dispatches, Operands, StepContext, constants, given
from doppler_engine.backends.gpu.packing import vector_buffer
from doppler_engine.backends.gpu.step_layout import query_tile
from doppler_engine.graph import ops

_COMPRESS_THREADS = 32
_TENSOR_ROWS = 16  # the queries of one instruction
_TILE_HEADS = 4
# A lone token's attention takes its form from how many blocks the step has, over all heads. In a small model at a
# short context, heads that shared their keys would leave most of the device idle.
_FEW_HEADS, _FEW_BLOCKS = 16, 128
# With many, what counts is not how soon one workgroup ends but how many fit on the device.
_MANY_BLOCKS = 1024
_STAGED_QUADS, _MERGE_THREADS = (16, 8), (32, 128)  # each with fewer, and with many
_MOST_THREADS, _MERGED_SPLITS = 256, 6


def rope_operands(context: StepContext, op: ops.RopeAndCache) -> Operands:
    """The operands of the `rope_and_cache` epilogue, which leaves each RoPE pair's two elements adjacent."""
    head_dim, rotation = op.cache.head_dim, op.rotation
    heads = op.out.width // head_dim - op.cache.heads
    operands, *others = context.cache_parts(op.cache, heads)
    operands |= given(heads=heads, kv_heads=op.cache.heads, shares=op.shares, is_staged=bool(others))
    if others and not op.shares:
        context.staged = op.cache
        operands |= given(cache=context.staging(op.cache))
    if not rotation:
        return operands | given(rope_pairs=0, is_interleaved=True)
    context.column_orders[op.out] = (
        np.arange(0, op.out.width, head_dim)[:, None] + rotation.pair_order(head_dim)
    ).ravel()
    table = vector_buffer(rotation, "the RoPE table", rotation.table, "lower kv_cache.max_seq_len")
    return operands | given(rope_table=table, rope_pairs=rotation.pairs, is_interleaved=rotation.is_interleaved)


def whole_head_operands(context: StepContext, op: ops.RopeAndCache) -> Operands:
    """For fragments/whole_heads.wgsl."""
    operands = rope_operands(context, op) | given(eps=op.norms[0].eps if op.norms else None)
    if op.norms:
        operands |= constants(op, "gains", np.concatenate([norm.gains() for norm in op.norms]))
    return operands


def rope_and_cache(context: StepContext, op: ops.RopeAndCache) -> Dispatches:
    operands = context.values_of(op) | whole_head_operands(context, op)
    heads = op.out.width // op.cache.head_dim + op.cache.value_heads
    yield context.dispatch(op.out.name, "norm_and_rope", operands, lambda shape: shape.tokens * heads)


def attend(context: StepContext, op: ops.Attention) -> Dispatches:
    """Heads attend independently, so each part of a split cache is a smaller attention over its own columns."""
    parts = context.cache_parts(op.cache, op.out.width // op.cache.head_dim)
    is_staged, context.staged = context.staged is op.cache, None
    for number, part in enumerate(parts):
        if is_staged:
            first = number * part.parameters["kv_heads"]
            staged = given(staged=context.staging(op.cache), all_kv_heads=op.cache.heads, first_kv_head=first)
            yield context.dispatch(op.cache.name, "store_heads", part | staged, lambda shape: shape.tokens)
        yield from _attend_to_part(context, op, part, number * part.parameters["heads"])


class _Extent(NamedTuple):
    """The size of the attention over one part of a cache."""

    heads: int
    kv_heads: int
    head_dim: int
    most_splits: int

    def splits(self, shape: StepShape) -> int:
        return min(shape.key_splits, self.most_splits)

    def flops(self, tokens: int, shape: StepShape) -> float:
        return 4.0 * tokens * self.splits(shape) * BLOCK_KEYS * self.heads * self.head_dim

    def sharing(self, most: int) -> int:
        """How many query heads of one key head a workgroup takes."""
        return max(count for count in range(1, most + 1) if self.heads // self.kv_heads % count == 0)


def _attend_to_part(context: StepContext, op: ops.Attention, part: Operands, first_head: int) -> Dispatches:
    capacity, window = context.capacity, op.cache.window
    heads, kv_heads = part.parameters["heads"], part.parameters["kv_heads"]
    first_column = first_head * op.cache.head_dim
    operands = context.values(queries=op.rotated, out=op.out) | part
    operands |= given(queries_start=first_column, out_start=first_column)
    operands |= given(page_size=capacity.page_size, pages_per_sequence=capacity.pages_per_sequence)
    operands |= given(scale=op.scale, cap=op.cap, window=window, has_sinks=bool(op.sinks), has_gate=bool(op.gate))
    if op.sinks:
        operands |= constants(op, "sinks", op.sinks.whole()[first_head : first_head + heads], first_head)
    if op.gate:
        operands |= context.values(gate=op.gate) | given(gate_start=op.gate.start + first_column)
    if operands.parameters["hot_window"]:
        operands |= given(threads=_COMPRESS_THREADS)
        yield context.dispatch(
            f"{op.cache.name} cold",
            "compress",
            operands,
            lambda shape: ceil_div(shape.tokens * kv_heads, _COMPRESS_THREADS),
        )
    most_splits = ceil_div(capacity.positions, BLOCK_KEYS)
    if window:
        most_splits = min(most_splits, ceil_div(window, BLOCK_KEYS) + 1)
    extent = _Extent(heads, kv_heads, op.cache.head_dim, most_splits)
    yield _attend_in_tiles(context, op, operands, extent)
    yield from _attend_with_lone_tokens(context, op, operands, extent)


def _attend_in_tiles(context: StepContext, op: ops.Attention, operands: Operands, extent: _Extent) -> Dispatch:
    on_tensor_cores = _suits_tensor_cores(context, op)
    group = extent.sharing(_TILE_HEADS) if on_tensor_cores else 1
    keys = 1 << min(context.kernels.prefill_attention.keys, BLOCK_KEYS).bit_length() - 1
    return context.dispatch(
        op.out.name,
        "cuda/tensor_attention" if on_tensor_cores else "prefill_attention",
        operands | given(tile_tokens=query_tile(context.kernels), lanes=keys // 4, group_heads=group, is_lone=False),
        lambda shape: shape.query_tiles * extent.heads // group,
        lambda shape: extent.flops(shape.tokens - shape.lone_tokens, shape),
    )


def _attend_with_lone_tokens(
    context: StepContext, op: ops.Attention, operands: Operands, extent: _Extent
) -> Dispatches:
    """Each block of keys is attended to on its own, and a second kernel merges a token's blocks."""
    capacity, settings = context.capacity, context.kernels.decode_attention
    on_tensor_cores = _suits_tensor_cores(context, op)
    most_heads = extent.sharing(_TENSOR_ROWS if on_tensor_cores else settings.heads)
    most_blocks = capacity.sequences * capacity.decode_span * extent.heads * extent.most_splits
    size = most_blocks * (extent.head_dim + 4) * 4
    partial_sums = working_buffer("attention splits", size, "lower scheduler.max_batch or kv_cache.max_seq_len")
    operands |= given(splits=partial_sums, max_splits=extent.most_splits, is_lone=True)
    # Half of the workgroup memory stages the keys.
    most_quads = min(context.target.workgroup_bytes // (2 * 16 * BLOCK_KEYS), extent.head_dim // 4)

    def blocks(shape: StepShape) -> int:
        return shape.lone_tokens * extent.splits(shape) * extent.heads

    def form(blocks: int) -> tuple[int, int]:
        """The heads of a workgroup, and the quads that it stages."""
        if on_tensor_cores:
            return most_heads, most_quads
        is_few = extent.heads <= _FEW_HEADS and blocks <= _FEW_BLOCKS
        return 1 if is_few else most_heads, min(_STAGED_QUADS[blocks > _MANY_BLOCKS], most_quads)

    def split(group: int, quads: int) -> Dispatch:
        threads = min(min(settings.keys, BLOCK_KEYS) * group, _MOST_THREADS)
        return context.dispatch(
            f"{op.out.name} splits",
            "cuda/tensor_attention" if on_tensor_cores else "decode_attention",
            operands | given(group_heads=group, most_staged_quads=quads, threads=threads),
            lambda shape: blocks(shape) // group * (form(blocks(shape)) == (group, quads)),
            lambda shape: extent.flops(shape.lone_tokens, shape),
        )

    def merge(threads: int) -> Dispatch:
        def workgroups(shape: StepShape) -> int:
            quads = shape.lone_tokens * extent.heads * extent.head_dim // 4
            return ceil_div(quads, threads) * (threads == _MERGE_THREADS[blocks(shape) > _MANY_BLOCKS])

        own = given(threads=threads, merged_splits=_MERGED_SPLITS)
        return context.dispatch(op.out.name, "merge_attention", operands | own, workgroups)

    sizes = [size for size in (1, _FEW_BLOCKS + 1, _MANY_BLOCKS + 1) if size <= most_blocks]
    yield from starmap(split, dict.fromkeys(map(form, sizes)))
    yield from map(merge, _MERGE_THREADS[: 1 + (most_blocks > _MANY_BLOCKS)])


def _suits_tensor_cores(context: StepContext, op: ops.Attention) -> bool:
    """This is part of the arithmetic: other caches and widths of head attend as in float32."""
    is_f16 = [tier.formats(op.cache) for tier in context.capacity.tiers(op.cache.window)] == [("f16", "f16")]
    return context.arithmetic == "bfloat16" and is_f16 and op.cache.head_dim % 16 == 0 and op.cache.head_dim <= 256
