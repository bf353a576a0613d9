"""Lowering matrix multiplications, dense or over experts, with a fused norm, LoRA update and epilogue."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import ceil_div, round_up
from doppler_engine.backends.gpu.dispatch import CHUNK, BufferSpec, Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.gpu.lowering.attention import rope_operands
from doppler_engine.backends.gpu.lowering.context import Context, Dispatches, Operands, StepContext, constants, given
from doppler_engine.backends.gpu.packing import PackedMatrix, Pairing, Segment
from doppler_engine.config.rules import MatrixFacts, counts_by_rule, first_match
from doppler_engine.config.sections import RowRuleConfig, TiledRuleConfig
from doppler_engine.graph import ops
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.graph.parts import Value, stacked_bias
from doppler_engine.graph.passes import Fused

Rule = RowRuleConfig | TiledRuleConfig
_RANK_BLOCK = 16


def matmul(context: StepContext, op: ops.MatMul, fused: Fused, adaptations: Sequence[Adaptation]) -> Dispatches:
    # A probed matmul runs twice on the same weights: once with its epilogue, and once to store its own result.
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
    if update := _LoraUpdate.of(context, op, matrix, adaptations):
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
            grouping, groups = _group_tokens(context, op, op.choices, rule.tokens, counts)
            yield grouping
            form |= given(tiling="grouped") | groups
        for segment in matrix.segments(context.max_binding_bytes):
            yield replace(_dispatch(context, op, fused.out.name, form, rule, counts, segment), matrix=facts)


def plain_matmul(context: Context, op: ops.MatMul, most_tokens: int) -> Dispatches:
    """A tiled matmul with nothing fused in, using the one rule that suits `most_tokens`."""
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
            return given(epilogue="rope_and_cache") | rope_operands(context, after)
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
        tiles = _most_tiles(op, tokens, rule.tokens) if op.choices else ceil_div(tokens, rule.tokens)
        return tiles * ceil_div(segment.rows, rule.rows)

    dispatch = context.dispatch(
        f"{name} at {min(counts)} to {max(counts)} {axis}",
        "tiled_matmul" if isinstance(rule, TiledRuleConfig) else "row_matmul",
        form | given(**vars(segment)),
        workgroups,
        lambda shape: 2.0 * shape.rows(axis) * depth * segment.rows * segment.columns,
    )
    return replace(dispatch, weight_share=depth / len(op.stacks))


def _most_tiles(op: ops.MatMul, tokens: int, tile_tokens: int) -> int:
    """An upper bound on the tiles: whatever the routing, each expert leaves at most one partly empty."""
    members = tokens * op.out.depth
    return min(members, members // tile_tokens + len(op.stacks))


def _group_tokens(
    context: StepContext, op: ops.MatMul, choices: Value, tile_tokens: int, counts: frozenset[int]
) -> tuple[Dispatch, Operands]:
    """The dispatch that groups a step's tokens by expert into tiles, and the matmul's operands for reading them."""
    members = context.layout.bounds.rows * op.out.depth
    size = 4 + 12 * members + 4 * members  # follows kernels/fragments/groups.wgsl
    groups = given(
        groups=working_buffer(f"{context.token_class} expert groups", size, "lower scheduler.prefill_chunk"),
        experts=len(op.stacks),
        chosen=op.out.depth,
        tile_tokens=tile_tokens,
    )
    label = f"{op.out.name} groups at {min(counts)} to {max(counts)} tokens"
    operands = groups | context.values(choices=choices)
    return context.dispatch(label, "group_by_expert", operands, lambda shape: int(shape.tokens in counts)), groups


class _LoraUpdate:
    @classmethod
    def of(
        cls, context: StepContext, op: ops.MatMul, matrix: PackedMatrix, adaptations: Sequence[Adaptation]
    ) -> Self | None:
        """One matmul's LoRA updates, laid out for kernels/fragments/updates.wgsl. None if no adapter targets it."""
        ranks = {
            each: round_up(max(each.rank(part.site) for part in op.stacks[0]), _RANK_BLOCK) for each in adaptations
        }
        return cls(context, op, matrix, ranks) if any(ranks.values()) else None

    def __init__(
        self, context: StepContext, op: ops.MatMul, matrix: PackedMatrix, ranks: dict[Adaptation, int]
    ) -> None:
        self._context, self._op, self._matrix, self._ranks = context, op, matrix, ranks
        self._parts = op.stacks[0]
        self._lows = len(self._parts) * max(ranks.values())  # of one token
        self._low_floats = self._lows * max(map(context.capacity.tokens, context.capacity.token_classes))
        floats_per_rank = len(self._parts) * padded(matrix.columns) + matrix.rows
        sizes = (rank * floats_per_rank for rank in ranks.values())
        *self._starts, floats = accumulate(sizes, initial=4 * len(ranks) + self._low_floats)
        advice = "use fewer adapters at once, or lower scheduler.prefill_chunk"
        buffer = BufferSpec((op, "updates"), "adapters", 4 * floats, f"{op.out.name} adapters", advice, self._content)
        is_alternating = len(self._parts) == 2 and matrix.order()[1] == self._parts[0].outputs
        part_starts = tuple(accumulate((part.outputs for part in self._parts[:-1]), initial=0))
        self.operands = given(updates=buffer, update_parts=part_starts, parts_alternate=bool(is_alternating))
        self.operands |= given(only_entry=tuple(self._entries()[0].tolist()) if len(ranks) == 1 else None)

    def _entries(self) -> NDArray[Any]:
        places = zip(self._ranks.values(), self._starts, strict=True)
        return np.array([(rank, start, 4 * len(self._ranks), self._lows) for rank, start in places], np.uint32) // 4

    def shrink(self, main: Operands) -> Dispatch:
        """The dispatch that computes A x. It takes its input from the `main` matmul's operands."""
        names = ("has_norm", "has_bias")
        operands = Operands({name: main.parameters[name] for name in names}, main.buffers) | self.operands
        return self._context.dispatch(
            f"{self._op.out.name} adapters",
            "shrink",
            operands | given(columns=self._matrix.columns),
            lambda shape: shape.tokens * self._lows // 4,
            lambda shape: 2.0 * shape.tokens * self._lows * self._matrix.columns,
        )

    def _content(self) -> Iterator[NDArray[Any]]:
        yield self._entries()
        yield np.zeros(self._low_floats, np.float32)
        for adaptation, rank in self._ranks.items():
            if rank:
                yield from self._matrices(adaptation, rank)

    def _matrices(self, adaptation: Adaptation, rank: int) -> tuple[NDArray[Any], NDArray[Any]]:
        columns, first = self._matrix.columns, 0
        all_a = np.zeros((len(self._parts), rank, padded(columns)), np.float32)
        all_b = np.zeros((self._matrix.rows, rank), np.float32)
        for index, part in enumerate(self._parts):
            if matrices := adaptation.matrices(part.site):
                a, b = matrices
                all_a[index, : len(a), :columns], all_b[first : first + len(b), : len(a)] = a, b
            first += part.outputs
        return all_a, all_b[self._matrix.order()]
