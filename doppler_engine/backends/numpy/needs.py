"""What a load will hold in memory, known from shapes before any of it is read."""

import math
from collections.abc import Iterable

from doppler_engine.backends.capacity import Capacity
from doppler_engine.backends.host_memory import refuse_excess
from doppler_engine.backends.numpy.products import Matrices, float32_bytes, weight_stacks
from doppler_engine.backends.training import SLOTS, TrainingCapacity
from doppler_engine.graph import ops
from doppler_engine.graph.gradients import TrainingGraph
from doppler_engine.graph.graph import Graph

_WEIGHTS = "the weights in float32"
_ON_A_GPU = "or use backend=wgpu, which keeps weights as they are stored"


def check_plan_fits(graph: Graph, capacity: Capacity, matrices: Matrices) -> None:
    pages = sum(
        capacity.cache_slots(tier.window) * tier.token_bytes(cache.heads, cache.head_dim)
        for cache in graph.caches
        for tier in capacity.tiers(cache.window)
    )
    states = sum(4 * capacity.states * math.prod(state.shape) for state in graph.states)
    needs = {_WEIGHTS: _weight_bytes(graph.ops, matrices), "the cache": pages + states}
    refuse_excess(needs, f"choose a smaller model or kv_cache, {_ON_A_GPU}")


def check_trainer_fits(graph: TrainingGraph, capacity: TrainingCapacity, matrices: Matrices) -> None:
    buffers: dict[int, int] = {}
    for value, number in graph.buffers().items():
        buffers[number] = max(buffers.get(number, 0), 4 * value.width * getattr(capacity, value.axis))
    needs = {
        _WEIGHTS: _weight_bytes(graph.phases["forward"] + graph.phases["loss"], matrices),
        "the adapter and the optimiser": 4 * len(SLOTS) * graph.parameters.count,
        "a batch": sum(buffers.values()),
    }
    refuse_excess(needs, f"choose a smaller model, task.lora.rank or task.batch_size, {_ON_A_GPU}")


def _weight_bytes(program: Iterable[ops.Op], loaded: Matrices) -> int:
    return sum(float32_bytes(stack) for stack in weight_stacks(program) if stack not in loaded)
