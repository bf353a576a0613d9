"""Routing tokens to experts, and mixing what the experts give."""

from doppler_engine.backends.gpu.dispatch import Dispatch, working_buffer
from doppler_engine.backends.gpu.lowering.context import Dispatches, Operands, StepContext, given
from doppler_engine.graph import ops
from doppler_engine.graph.parts import Value
from doppler_engine.graph.passes import Fused


def topk_router(context: StepContext, op: ops.TopKRouter) -> Dispatches:
    operands = context.values(logits=op.logits, out=op.out) | context.readback(op)
    operands |= given(experts=op.logits.width, chosen=op.out.width // 2, normalize=op.normalize)
    yield context.dispatch(op.out.name, "topk_router", operands, lambda shape: shape.tokens)


def mix(context: StepContext, op: ops.MixExperts, fused: Fused) -> Dispatches:
    operands = context.values(x=op.x, choices=op.choices, out=fused.out) | context.addition(fused.after)
    operands |= given(columns=op.x.width, chosen=op.x.depth)
    yield context.dispatch(fused.out.name, "mix_experts", operands, lambda shape: shape.tokens)


def most_tiles(op: ops.MatMul, tokens: int, tile_tokens: int) -> int:
    """However the tokens choose, each expert leaves at most one tile part empty."""
    members = tokens * op.out.depth
    return min(members, members // tile_tokens + len(op.stacks))


def group_tokens(
    context: StepContext, op: ops.MatMul, choices: Value, tile_tokens: int, counts: frozenset[int]
) -> tuple[Dispatch, Operands]:
    """The dispatch that sorts a step's choices into tiles of one expert each, and what a product reads them with."""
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
