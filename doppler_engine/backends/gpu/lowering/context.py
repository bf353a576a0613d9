"""What the lowering of every op needs: shaders, and the buffers of values, weights and sequences."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from doppler_engine.arrays import Floats, Ints
from doppler_engine.backends import int8
from doppler_engine.backends.capacity import CACHE_BITS, Capacity, Tier, head_words
from doppler_engine.backends.gpu.dispatch import BufferSpec, Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.gpu.packing import vector_buffer
from doppler_engine.backends.gpu.shaders import specialise
from doppler_engine.backends.gpu.step_layout import StepLayout
from doppler_engine.config.sections import Int8TensorRuleConfig, TensorRuleConfig, WgslKernelsConfig
from doppler_engine.errors import InputError
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lora import Slot
from doppler_engine.graph.parts import Axis, Columns, KvCache, RecurrentState, Value
from doppler_engine.graph.passes import Fused, assign_buffers, fuse

Dispatches = Iterator[Dispatch]
SMALLER_STEPS = "lower scheduler.prefill_chunk or scheduler.max_batch"


@dataclass(frozen=True)
class Operands:
    """What a kernel's template and its bindings are given. A buffer that the shader does not declare is dropped."""

    parameters: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, BufferSpec] = field(default_factory=dict)

    def __or__(self, other: "Operands") -> "Operands":
        return Operands(self.parameters | other.parameters, self.buffers | other.buffers)


def given(**operands: Any) -> Operands:
    buffers = {name: operand for name, operand in operands.items() if isinstance(operand, BufferSpec)}
    return Operands({name: operand for name, operand in operands.items() if name not in buffers}, buffers)


def constants(op: ops.Op, name: str, values: Floats, form: object = None) -> Operands:
    """Small weights, as float32. They belong to the plan, as its ops do. `form` tells one op's variants apart."""
    return given(**{name: vector_buffer((op, name, form), f"{op.out.name} {name}", values, "")})


def need_quads(width: int) -> None:
    if width % 4:
        raise InputError(f"a GPU needs a head width that is a multiple of 4, not {width}; use backend=numpy")


class Target(NamedTuple):
    """What lowering knows of the config and the device."""

    kernels: WgslKernelsConfig
    max_binding_bytes: int
    arithmetic: str = "float32"
    workgroup_bytes: int = 16384  # what WebGPU promises
    tensor_product: tuple[TensorRuleConfig, ...] = ()  # only CUDA has these two
    int8_tensor_product: tuple[Int8TensorRuleConfig, ...] = ()


class StepContext:
    def __init__(
        self, graph: Graph, capacity: Capacity, target: Target, fusion: Callable[[Graph], list[Fused]] = fuse
    ) -> None:
        self.graph = graph
        self.capacity = capacity
        self.target = target
        self.kernels, self.max_binding_bytes, self.arithmetic, *_ = target
        self.ops = fusion(graph)
        # Stored in bfloat16 by the kernel that makes them, which spares a dispatch.
        self.rounded = _only_multiplied(self.ops) if self.arithmetic == "bfloat16" else set()
        self.integer_weights = int8.integer_weights(graph) if self.arithmetic == "int8" else {}
        self._buffer_numbers = assign_buffers(self.ops, graph.logits)
        self.layout = StepLayout(capacity, self.kernels)
        # For a value whose columns a kernel leaves in another order: the one that stands at each place.
        self.column_orders: dict[Value, Ints] = {}

    def most_tokens(self, axis: Axis) -> int:
        return self.capacity.tokens if axis == "tokens" else self.capacity.outputs

    def advice(self, axis: Axis) -> str:
        """Which settings shrink a buffer along that axis."""
        return SMALLER_STEPS

    def buffer(self, value: Value) -> BufferSpec:
        size = self.most_tokens(value.axis) * value.depth * padded(value.width) * 4
        if value in self.rounded:
            return self.rounded_buffer(value, "kept")
        return working_buffer(f"activations {self._buffer_numbers[value]}", size, self.advice(value.axis))

    def rounded_buffer(self, value: Value, use: str) -> BufferSpec:
        """For the value in bfloat16. Values of one width share it, so its padding stays zero."""
        size = self.most_tokens(value.axis) * value.depth * padded(value.width) * 2
        number = self._buffer_numbers[value] if use == "kept" else f"{value.depth} x {value.width} {value.axis}"
        return working_buffer(f"{use} bfloat16 activations {number}", size, self.advice(value.axis))

    def dispatch(
        self,
        label: str,
        kernel: str,
        operands: Operands,
        workgroups: Callable[[StepShape], int],
        flops: Callable[[StepShape], float] = lambda shape: 0.0,
    ) -> Dispatch:
        shader = specialise(kernel, batch=self.layout.bounds, **operands.parameters)
        buffers = operands.buffers | {"batch": self.layout.buffer}
        return Dispatch(label, shader, {name: buffers[name] for name in shader.bindings}, workgroups, flops)

    def values(self, **values: Value | Columns) -> Operands:
        """Each as a buffer NAME, with the parameters NAME_stride and NAME_start, counted in floats."""
        operands = Operands()
        for name, part in values.items():
            value, start = (part.value, part.start) if isinstance(part, Columns) else (part, 0)
            operands |= given(
                **{name: self.buffer(value), f"{name}_stride": padded(value.width), f"{name}_start": start}
            )
            if value in self.rounded:
                operands |= given(**{f"{name}_is_bf16": True})
        return operands

    def values_of(self, op: ops.Op) -> Operands:
        """The op's inputs and its result, under the names of its fields."""
        return self.values(**{name: part for name, part in vars(op).items() if isinstance(part, Value | Columns)})

    def addition(self, after: ops.Op | None) -> Operands:
        """For fragments/output.wgsl and the `add` epilogue."""
        if isinstance(after, ops.Add):
            return self.values(residual=after.residual) | given(added_scale=after.scale)
        return given(added_scale=None)

    def cache(self, cache: KvCache, heads: int) -> Operands:
        need_quads(cache.head_dim)
        *cold, hot = self.capacity.tiers(cache.window)
        operands = given(
            cache=tier_buffer(cache, hot, self.capacity),
            cache_dtype=hot.keys,
            pool=self.capacity.pools.index(hot.window),
        )
        operands |= given(heads=heads, kv_heads=cache.heads, head_dim=cache.head_dim, hot_window=None)
        operands |= given(halves=len(hot.formats(cache)))
        for tier in cold:
            operands |= given(
                cold=tier_buffer(cache, tier, self.capacity), cold_pool=self.capacity.pools.index(tier.window)
            )
            halves = tuple((CACHE_BITS[format], head_words(format, cache.head_dim)) for format in tier.formats(cache))
            operands |= given(hot_window=hot.window, cold_halves=halves)
        return operands

    def state(self, state: RecurrentState) -> BufferSpec:
        size = self.capacity.states * max(4, math.prod(state.shape)) * 4
        return BufferSpec(state, "cache", size, "one layer's recurrent state", "lower scheduler.max_batch", None)

    def readback(self, op: ops.Op, *details: int) -> Operands:
        """The op's first column goes in a buffer, ahead of any `details`, so that layers share a shader."""
        words = np.array([self.graph.readback[op.out].start, *details], np.uint32)
        place = vector_buffer((op, "place"), f"{op.out.name} place", words, "")
        return given(
            readback=readback_buffer(self.graph, self.capacity), place=place, readback_width=self.graph.readback_width
        )


def _only_multiplied(program: list[Fused]) -> set[Value]:
    """Those results of attention and of gated matmuls that nothing reads but matmuls, as their x."""
    made = {op.out for op in program if isinstance(op.main, ops.Attention) or isinstance(op.after, ops.Gate)}
    parts = [part for op in program for part in (op.before, op.main, op.after) if part]
    multiplied = {part.x for part in parts if isinstance(part, ops.MatMul)}
    return (made & multiplied) - {value for part in parts if not isinstance(part, ops.MatMul) for value in part.inputs}


def tier_buffer(cache: KvCache, tier: Tier, capacity: Capacity) -> BufferSpec:
    size = capacity.cache_slots(tier.window) * tier.token_bytes(cache)
    advice = "lower kv_cache.num_pages (if contiguous, kv_cache.max_seq_len or scheduler.max_batch)"
    return BufferSpec((cache, tier), "cache", size, "one layer's KV cache", advice, None)


def readback_buffer(graph: Graph, capacity: Capacity) -> BufferSpec:
    size = capacity.tokens * graph.readback_width * 4
    return working_buffer("the readback", size, "lower scheduler.prefill_chunk, or probe less")


def slot_buffer(graph: Graph, slot: Slot) -> BufferSpec:
    return working_buffer(f"the adapter's {slot}", 4 * graph.trained_floats, "lower task.lora.rank")
