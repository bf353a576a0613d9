"""From a graph to the dispatches of one class of token."""

from collections.abc import Iterator
from typing import Any

from doppler_engine.arrays import ceil_div
from doppler_engine.backends.step import LAST_DRAWN, Capacity, TokenClass
from doppler_engine.backends.wgpu.packing import PackedMatrix, Segment, vector_buffer
from doppler_engine.backends.wgpu.program import BufferSpec, Dispatch, StepShape, padded, working_buffer
from doppler_engine.backends.wgpu.readout import Readout
from doppler_engine.backends.wgpu.shaders import Shader, specialise
from doppler_engine.backends.wgpu.step_layout import StepLayout
from doppler_engine.config.rules import counts_by_rule, first_match
from doppler_engine.config.views import RowProductRule, TiledProductRule, WgslKernels
from doppler_engine.errors import InputError
from doppler_engine.graph import ops
from doppler_engine.graph.fusion import fuse_norms, fuse_products
from doppler_engine.graph.graph import Graph
from doppler_engine.graph.lifetimes import assign_buffers

Parameters = dict[str, Any]
Buffers = dict[str, BufferSpec]


class Lowering:
    def __init__(
        self,
        graph: Graph,
        token_class: TokenClass,
        capacity: Capacity,
        kernels: WgslKernels,
        readout: Readout,
        max_binding_bytes: int,
    ) -> None:
        self._class = token_class
        self._capacity = capacity
        self._kernels = kernels
        self._readout = readout
        self._max_binding_bytes = max_binding_bytes
        self._row_axes: tuple[ops.Axis, ...] = ("outputs",) if token_class == "prompt" else ("tokens", "outputs")
        # A row product reads its whole input anyway. A tiled one would repeat the norm for each tile.
        graph = fuse_norms(fuse_products(graph), self._row_axes)
        self._buffer_numbers = assign_buffers(graph)
        self.layout = StepLayout(token_class, capacity, kernels)
        self.logits = self._activation(graph.logits)
        self.dispatches = [dispatch for op in graph.ops for dispatch in self._lower(op)]
        self.dispatches += readout.dispatches(self.layout, self.logits)

    def _lower(self, op: ops.Op) -> Iterator[Dispatch]:
        match op:
            case ops.Embed():
                return self._embed(op)
            case ops.RmsNorm():
                return self._rms_norm(op)
            case ops.Product():
                return self._product(op)
            case ops.Attend():
                return self._prefill_attention(op) if self._class == "prompt" else self._decode_attention(op)
            case ops.SelectOutputs():
                return self._select_outputs(op)
        raise NotImplementedError(f"{type(op).__name__} runs only as part of a product")

    def _shader(self, kernel: str, **parameters: Any) -> Shader:
        return specialise(kernel, batch=self.layout.bounds, **parameters)

    def _most_rows(self, axis: ops.Axis) -> int:
        return self.layout.bounds.tokens if axis == "tokens" else self.layout.bounds.outputs

    def _activation(self, value: ops.Value) -> BufferSpec:
        setting = "max_batch" if value.axis in self._row_axes else "prefill_chunk"
        size = self._most_rows(value.axis) * padded(value.width) * 4
        return working_buffer(
            f"{self._class} activations {self._buffer_numbers[value]}", size, f"lower scheduler.{setting}"
        )

    def _buffers(self, **values: ops.Value) -> Buffers:
        return {"batch": self.layout.buffer} | {name: self._activation(value) for name, value in values.items()}

    def _cache(self, cache: ops.Cache) -> BufferSpec:
        if cache.head_dim % 4:
            raise InputError(
                f"backend=wgpu needs a head width that is a multiple of 4, not {cache.head_dim}; use backend=numpy"
            )
        size = (
            self._capacity.cache_slots
            * 2
            * cache.heads
            * cache.head_dim
            * (2 if self._capacity.cache_dtype == "f16" else 4)
        )
        advice = "lower kv_cache.num_pages (if contiguous, kv_cache.max_seq_len or scheduler.max_batch)"
        return BufferSpec(cache, "cache", size, "one layer's KV cache", advice, None)

    def _segments(self, matrix: PackedMatrix) -> Iterator[tuple[Segment, Parameters]]:
        for segment in matrix.segments(self._max_binding_bytes):
            yield (
                segment,
                {
                    "format": matrix.format,
                    "columns": matrix.columns,
                    "first_row": segment.first_row,
                    "rows": segment.rows,
                },
            )

    def _embed(self, op: ops.Embed) -> Iterator[Dispatch]:
        for segment, parameters in self._segments(PackedMatrix((op.table,), 0, 0)):
            buffers = self._buffers(out=op.out) | {"weights": segment.buffer, "last_drawn": self._readout.last_drawn}
            shader = self._shader("embed", last_drawn_mark=LAST_DRAWN, **parameters)
            yield Dispatch(op.out.name, shader, buffers, lambda shape: shape.tokens)

    def _rms_norm(self, op: ops.RmsNorm) -> Iterator[Dispatch]:
        shader = self._shader("rms_norm", columns=op.x.width, eps=op.norm.eps, axis=op.x.axis)
        buffers = self._buffers(x=op.x, out=op.out) | {"gain": _gain(op.norm)}
        yield Dispatch(op.out.name, shader, buffers, lambda shape: shape.rows(op.x.axis))

    def _select_outputs(self, op: ops.SelectOutputs) -> Iterator[Dispatch]:
        shader = self._shader("select_outputs", columns=op.x.width)
        yield Dispatch(op.out.name, shader, self._buffers(x=op.x, out=op.out), lambda shape: shape.outputs)

    def _product(self, op: ops.Product) -> Iterator[Dispatch]:
        matrix, parameters, buffers = self._epilogue(op)
        buffers |= self._buffers(x=op.x, out=op.out)
        bias = ops.stacked_bias(op.projections)
        parameters |= {"axis": op.x.axis, "out_stride": padded(op.out.width), "has_bias": bias is not None}
        if bias is not None:
            ordered = bias.take(matrix.order(), mode="clip")
            buffers["bias"] = vector_buffer((matrix, "bias"), f"{op.out.name} bias", "weights", ordered, "")
        if op.norm:
            buffers["gain"] = _gain(op.norm)
            parameters["eps"] = op.norm.eps
        for rule, counts in self._forms(op, matrix).items():
            kernel, form = self._form(op, matrix, rule, max(counts))
            for segment, placement in self._segments(matrix):
                shader = self._shader(kernel, **parameters, **form, **placement)
                yield _product_dispatch(op, shader, buffers | {"weights": segment.buffer}, rule, counts, segment)

    def _forms(self, op: ops.Product, matrix: PackedMatrix) -> dict[RowProductRule | TiledProductRule, frozenset[int]]:
        """Each rule that a step can meet, with the token counts at which it applies."""
        rules = self._kernels.row_product if op.x.axis in self._row_axes else self._kernels.tiled_product
        return counts_by_rule(rules, matrix.columns, matrix.rows, self._most_rows(op.x.axis))

    def _form(
        self, op: ops.Product, matrix: PackedMatrix, rule: RowProductRule | TiledProductRule, most: int
    ) -> tuple[str, Parameters]:
        tile = {"tile_tokens": rule.tokens, "tile_rows": rule.rows}
        if isinstance(rule, TiledProductRule):
            return "tiled_product", tile | {
                "depth": rule.depth,
                "thread_tokens": rule.thread_tokens,
                "thread_rows": rule.thread_rows,
            }
        lanes = first_match(self._kernels.row_lanes, inputs=matrix.columns, outputs=matrix.rows).lanes
        return "row_product", tile | {
            "variant": rule.variant,
            "lanes": lanes,
            "unroll": min(rule.unroll, ceil_div(matrix.columns, 8 * lanes)),
            "most_tokens": most,
            "has_norm": op.norm is not None,
        }

    def _epilogue(self, op: ops.Product) -> tuple[PackedMatrix, Parameters, Buffers]:
        tensors = tuple(projection.weight for projection in op.projections)
        match op.epilogue:
            case ops.ThenAdd(residual):
                return PackedMatrix(tensors, 0, 0), {"epilogue": "add"}, self._buffers(residual=residual)
            case ops.ThenSwiGlu():
                return PackedMatrix(tensors, 2 * op.out.width, 2 * op.out.width), {"epilogue": "swiglu"}, {}
            case ops.ThenRotateAndStore(rotation, cache):
                matrix = PackedMatrix(tensors, op.out.width + cache.heads * cache.head_dim, cache.head_dim)
                turns = vector_buffer(
                    rotation, "the RoPE table", "working", rotation.table, "lower kv_cache.max_seq_len"
                )
                parameters = {"epilogue": "rotate_and_store", **self._head_parameters(op.out, cache)}
                return matrix, parameters, {"turns": turns, "cache": self._cache(cache)}
        return PackedMatrix(tensors, 0, 0), {"epilogue": "store"}, {}

    def _head_parameters(self, queries: ops.Value, cache: ops.Cache) -> Parameters:
        return {
            "heads": queries.width // cache.head_dim,
            "kv_heads": cache.heads,
            "head_dim": cache.head_dim,
            "stride": padded(queries.width),
            "cache_dtype": self._capacity.cache_dtype,
        }

    def _attention_parameters(self, op: ops.Attend) -> Parameters:
        paging = {"page_size": self._capacity.page_size, "pages_per_sequence": self._capacity.pages_per_sequence}
        return self._head_parameters(op.queries, op.cache) | paging | {"scale": op.scale}

    def _attention_flops(self, op: ops.Attend, shape: StepShape) -> float:
        return 4.0 * shape.tokens * shape.key_splits * self._kernels.decode_attention.keys * op.out.width

    def _prefill_attention(self, op: ops.Attend) -> Iterator[Dispatch]:
        tile, parameters = self._kernels.prefill_attention, self._attention_parameters(op)
        yield Dispatch(
            op.out.name,
            self._shader("prefill_attention", tile_tokens=tile.queries, block_keys=tile.keys, **parameters),
            self._buffers(queries=op.queries, out=op.out) | {"cache": self._cache(op.cache)},
            lambda shape: shape.query_tiles * parameters["heads"],
            lambda shape: self._attention_flops(op, shape),
        )

    def _decode_attention(self, op: ops.Attend) -> Iterator[Dispatch]:
        tile, parameters = self._kernels.decode_attention, self._attention_parameters(op)
        heads: int = parameters["heads"]
        group_heads = max(count for count in range(1, tile.heads + 1) if heads // op.cache.heads % count == 0)
        max_splits = ceil_div(self._capacity.positions, tile.keys)
        parameters |= {"split_keys": tile.keys, "max_splits": max_splits}
        size = self._capacity.sequences * heads * max_splits * (op.cache.head_dim + 4) * 4
        splits = {
            "splits": working_buffer("attention splits", size, "lower scheduler.max_batch or kv_cache.max_seq_len")
        }
        yield Dispatch(
            f"{op.out.name} splits",
            self._shader("decode_attention", group_heads=group_heads, **parameters),
            self._buffers(queries=op.queries) | {"cache": self._cache(op.cache)} | splits,
            lambda shape: shape.tokens * shape.key_splits * heads // group_heads,
            lambda shape: self._attention_flops(op, shape),
        )
        merge = self._shader("merge_attention", **parameters)
        yield Dispatch(op.out.name, merge, self._buffers(out=op.out) | splits, lambda shape: shape.tokens * heads)


def _gain(norm: ops.Norm) -> BufferSpec:
    return vector_buffer(norm.gain, norm.gain.name, "weights", norm.gain.whole(), "")


def _product_dispatch(
    op: ops.Product,
    shader: Shader,
    buffers: Buffers,
    rule: RowProductRule | TiledProductRule,
    counts: frozenset[int],
    segment: Segment,
) -> Dispatch:
    def workgroups(shape: StepShape) -> int:
        tokens = shape.rows(op.x.axis)
        return ceil_div(tokens, rule.tokens) * ceil_div(segment.rows, rule.rows) if tokens in counts else 0

    label = f"{op.out.name} at {min(counts)} to {max(counts)} {op.x.axis}"
    return Dispatch(
        label, shader, buffers, workgroups, lambda shape: 2.0 * shape.rows(op.x.axis) * segment.rows * op.x.width
    )
