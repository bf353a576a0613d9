"""Matrix products, dense or over experts, with the norm before them and the epilogue after."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.gpu.dispatch import CHUNK, Dispatch, StepShape
from doppler_engine.backends.gpu.lowering.attention import rotation_operands
from doppler_engine.backends.gpu.lowering.context import Context, Dispatches, Operands, StepContext, constants, given
from doppler_engine.backends.gpu.lowering.experts import group_tokens, most_tiles
from doppler_engine.backends.gpu.lowering.lora import LoraUpdate
from doppler_engine.backends.gpu.packing import PackedMatrix, Pairing, Segment
from doppler_engine.config.rules import MatrixFacts, counts_by_rule, first_match
from doppler_engine.config.sections import RowRuleConfig, TiledRuleConfig
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.parts import stacked_bias
from doppler_engine.graph.passes import Fused

Rule = RowRuleConfig | TiledRuleConfig


def matmul(context: StepContext, op: ops.MatMul, fused: Fused, adaptations: Sequence[Adaptation]) -> Dispatches:
    # An observed product runs twice on the same weights: once with its epilogue, and once to store its own result.
    reader = next((other.after for other in context.ops if other.main is op and other.after), None)
    matrix = PackedMatrix(tuple(tuple(part.weight for part in stack) for stack in op.stacks), _pairing(reader))
    if matrix.pairing:
        context.column_orders[op.out] = matrix.order()

    x = fused.before.x if fused.before else op.x
    operands = context.values(x=x, out=fused.out) | _epilogue(context, fused.after)
    bias = stacked_bias(op.stacks)
    operands |= given(axis=x.axis, has_bias=bias is not None, all_rows=matrix.rows, experts=len(op.stacks))
    operands |= given(chosen=op.out.depth, x_depth=x.depth, has_norm=fused.before is not None)
    vectors = [np.pad(fused.before.norm.gains(), (0, -x.width % CHUNK))] if fused.before else []
    if bias is not None:
        vectors.append(bias.take(matrix.order(), axis=1, mode="clip").ravel())
    if vectors:
        operands |= constants(op, "vectors", np.concatenate(vectors), fused.before)
    if fused.before:
        operands |= given(eps=fused.before.norm.eps)
    if update := LoraUpdate.of(context, op, matrix, adaptations):
        yield update.shrink(operands)
    operands |= update.operands if update else given(update_parts=None)

    rules = context.kernels.row_product if x.axis in context.row_axes else context.kernels.tiled_product
    facts = matrix.facts(op.out.depth)
    for rule, counts in counts_by_rule(rules, facts, context.most_tokens(x.axis)).items():
        form = operands | _form(context, facts, rule) | given(is_one_tile=max(counts) <= rule.tokens)
        if not op.choices:
            form |= given(tiling="dense")
        elif rule.tokens == 1:
            form |= given(tiling="chosen") | context.values(choices=op.choices)
        else:
            grouping, groups = group_tokens(context, op, op.choices, rule.tokens, counts)
            yield grouping
            form |= given(tiling="grouped") | groups
        for segment in matrix.segments(context.max_binding_bytes):
            yield replace(_dispatch(context, op, fused.out.name, form, rule, counts, segment), matrix=facts)


def plain_matmul(context: Context, op: ops.MatMul, most_tokens: int) -> Dispatches:
    """Tiled, with nothing fused in, and in the one form that suits `most_tokens`."""
    matrix, bias = PackedMatrix((tuple(part.weight for part in op.stacks[0]),), None), stacked_bias(op.stacks)
    rule = matrix.facts(1).match(context.kernels.tiled_product, most_tokens)
    operands = context.values(x=op.x, out=op.out) | _form(context, matrix.facts(1), rule)
    operands |= given(axis=op.x.axis, all_rows=matrix.rows, chosen=1, x_depth=1, has_norm=False, update_parts=None)
    operands |= given(epilogue="store", tiling="dense", is_one_tile=False, has_bias=bias is not None)
    if bias is not None:
        operands |= constants(op, "vectors", bias)
    for segment in matrix.segments(context.max_binding_bytes):
        yield _dispatch(context, op, op.out.name, operands, rule, range(1, most_tokens + 1), segment)


def _pairing(reader: ops.Op | None) -> Pairing | None:
    match reader:
        case ops.Gate():
            return Pairing(blocks=1, size=reader.x.width, pairs=reader.out.width)
        case ops.RopeAndCache(rotation=rotation, cache=cache) if rotation and not rotation.is_interleaved:
            return Pairing(blocks=reader.out.width // cache.head_dim, size=cache.head_dim, pairs=rotation.pairs)
    return None


def _epilogue(context: StepContext, after: ops.Op | None) -> Operands:
    match after:
        case ops.Add():
            return given(epilogue="add") | context.addition(after)
        case ops.Gate():
            return given(epilogue="gate", function=after.function)
        case ops.Activate():
            return given(epilogue="activate", function=after.function)
        case ops.RopeAndCache():
            return given(epilogue="rope_and_cache") | rotation_operands(context, after)
    return given(epilogue="store")


def _form(context: Context, matrix: MatrixFacts, rule: Rule) -> Operands:
    tile = given(tile_tokens=rule.tokens, tile_rows=rule.rows)
    if isinstance(rule, TiledRuleConfig):
        return tile | given(depth=rule.depth, thread_tokens=rule.thread_tokens, thread_rows=rule.thread_rows)
    lanes = first_match(context.kernels.row_lanes, **matrix._asdict()).lanes
    return tile | given(variant=rule.variant, lanes=lanes, unroll=min(rule.unroll, ceil_div(matrix.inputs, 8 * lanes)))


def _dispatch(
    context: Context, op: ops.MatMul, name: str, form: Operands, rule: Rule, counts: Collection[int], segment: Segment
) -> Dispatch:
    axis, depth = op.out.axis, op.out.depth

    def workgroups(shape: StepShape) -> int:
        if (tokens := shape.rows(axis)) not in counts:
            return 0
        tiles = most_tiles(op, tokens, rule.tokens) if op.choices else ceil_div(tokens, rule.tokens)
        return tiles * ceil_div(segment.rows, rule.rows)

    dispatch = context.dispatch(
        f"{name} at {min(counts)} to {max(counts)} {axis}",
        "tiled_matmul" if isinstance(rule, TiledRuleConfig) else "row_matmul",
        form | given(**vars(segment)),
        workgroups,
        lambda shape: 2.0 * shape.rows(axis) * depth * segment.rows * segment.columns,
    )
    return replace(dispatch, weight_share=depth / len(op.stacks))
