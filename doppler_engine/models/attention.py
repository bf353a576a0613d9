"""The attention blocks: grouped-query attention with its variants, and latent attention."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from doppler_engine.arrays import Floats
from doppler_engine.artifacts import views
from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.backends.arithmetic import ln
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Columns, KvCache, Norm, Projection, Value
from doppler_engine.models.rope import RopeSpec
from doppler_engine.models.spec import AttentionSpec, LatentAttentionSpec
from doppler_engine.models.weights import Weights

Part = Value | Columns


class _Keys(NamedTuple):
    """A layer's keys before their head norm and RoPE, its values, and the cache that they go to."""

    keys: Part
    values: Part
    norm: Norm | None
    cache: KvCache


class AttentionBlocks:
    """Emits a model's attention layers, which share their tables and, in some families, their keys and values."""

    def __init__(self, graph: Builder, positions: int) -> None:
        self._graph, self._positions = graph, positions
        self._rotation = cache(lambda rope: RopeSpec.rotation(rope, positions))
        self._tables: dict[Tensor, Value] = {}
        self._keys: dict[int | None, _Keys] = {}

    def grouped(self, spec: AttentionSpec, weights: Weights, x: Value) -> Value:
        graph, shares = self._graph, spec.cache_of is not None
        wide, narrow = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        has_values = not (shares or spec.values_from_keys)
        every = {
            "query": wide,
            "key": narrow * (not shares),
            "value": narrow * has_values,
            "output_gate": wide * spec.output_gate,
        }
        widths = {role: width for role, width in every.items() if width}
        projected = graph.linear("qkv", x, *weights.stack(widths, x.width, spec.qkv_bias))
        own = dict(zip(widths, projected.split(*widths.values()), strict=True))
        graph.label(**{f"{role[0]}_proj": part for role, part in own.items() if role != "output_gate"})

        queries = self._queries(spec, weights, own["query"])
        if not shares:
            self._keys[graph.layer] = self._own_keys(spec, weights, own["key"], own.get("value", own["key"]))
        keys, values, key_norm, kv = self._keys[spec.cache_of if shares else graph.layer]
        if [queries, keys, values] != list(own.values())[:3]:
            projected = graph.concatenate("joined_qkv", queries, keys, values)
        norms = (weights.norm("query_norm", spec.head_dim), key_norm) if key_norm else None
        rotated, rotation = graph.value("rotated", wide + narrow), self._rotation(spec.rope) if spec.rope else None
        graph.emit(ops.RopeAndCache(rotated, projected, norms, rotation, kv, shares))
        turned_queries, turned_keys = rotated.split(wide, narrow)
        graph.label(q_rope=turned_queries, **{} if shares else {"k_rope": turned_keys})

        graph.divide_into_heads(spec.head_dim, "attn_out", "q_proj", "k_proj", "v_proj", "q_rope", "k_rope")
        sinks = weights.tensor("sinks", spec.heads) if spec.sinks else None
        out = graph.value("attn_out", wide)
        graph.emit(ops.Attention(out, rotated, kv, spec.scale, spec.cap, sinks, own.get("output_gate")))
        return graph.linear("o_proj", out, weights.projection("attention_out", x.width, wide, spec.out_bias))

    def _queries(self, spec: AttentionSpec, weights: Weights, projected: Columns) -> Part:
        graph, growth = self._graph, spec.query_growth
        queries: Part = projected
        if spec.projection_norms:
            queries = self._normed("queries", projected, weights.norm("query_norm", projected.width))
        # In the first period the factor is 1.
        if growth and self._positions > growth.period:
            periods = np.arange(self._positions) // growth.period
            factors = np.array([1 + growth.rate * ln(1 + each) for each in range(periods[-1] + 1)], np.float32)
            table = self._by_position("query_growth", factors[periods, None])
            queries = graph.multiply("grown_queries", graph.concatenate("plain_queries", queries), table)
        return queries

    def _own_keys(self, spec: AttentionSpec, weights: Weights, keys: Part, values: Part) -> _Keys:
        if spec.projection_norms:
            keys = self._normed("keys", keys, weights.norm("key_norm", keys.width))
        if spec.value_norm:
            values = self._normed("values", values, weights.plain_norm(spec.head_dim))
        norm = weights.norm("key_norm", spec.head_dim) if spec.head_norms else None
        return _Keys(
            keys, values, norm, KvCache(f"{self._graph.layer}.cache", spec.kv_heads, spec.head_dim, spec.window)
        )

    def latent(self, spec: LatentAttentionSpec, weights: Weights, x: Value) -> Value:
        """The cache holds one head: the RoPE key and the latent. It serves as key and value to every query head.

        The matrix that would make a head's keys from the latent is applied to its queries instead, and the one for
        its values is applied after attention.
        """
        graph, heads, rank, rope_dim = self._graph, spec.heads, spec.rank, spec.rope_dim
        head_dim, width = spec.plain_dim + rope_dim, rope_dim + rank

        def norm(role: str, size: int) -> Norm:
            return replace(weights.norm(role, size), eps=spec.norm_eps)

        if spec.query_rank:
            first = weights.projection("query_down", spec.query_rank, x.width, spec.bias)
        else:
            first = weights.projection("query", heads * head_dim, x.width, bias=False)
        projected = graph.linear("latents", x, first, weights.projection("latent_down", width, x.width, spec.bias))
        queries, latent, rope_key = projected.split(first.outputs, rank, rope_dim)
        source = projected
        if spec.query_rank:
            low = self._normed("query_latent", queries, norm("query_norm", spec.query_rank))
            source = graph.linear("queries", low, weights.projection("query_up", heads * head_dim, low.width, False))
        graph.label(q_proj=Columns(source, 0, heads * head_dim))

        plain = graph.concatenate(
            "plain_queries", *(Columns(source, head * head_dim, spec.plain_dim) for head in range(heads)), depth=heads
        )
        key_ups = _head_matrices(weights.tensor("key_up", heads * spec.plain_dim, rank), heads)
        absorbed = self._for_each_head("absorbed_queries", plain, [views.transposed(each) for each in key_ups])
        halves = (
            half
            for head in range(heads)
            for half in (
                Columns(source, head * head_dim + spec.plain_dim, rope_dim),
                Columns(absorbed, head * rank, rank),
            )
        )
        key: list[Part] = [rope_key, self._normed("latent", latent, norm("latent_norm", rank))]
        if spec.query_rank:  # there would be four sources
            key = [graph.concatenate("key", *key)]
        joined = graph.concatenate("joined_qk", *halves, *key)

        kv = KvCache(f"{graph.layer}.cache", 1, width, None, has_values=False)
        rotated = graph.emit(
            ops.RopeAndCache(graph.like("rotated", joined), joined, None, self._rotation(spec.rope), kv)
        )
        turned_queries, turned_keys = rotated.split(heads * width, width)
        graph.label(q_rope=turned_queries, k_rope=turned_keys)
        mixed = graph.emit(
            ops.Attention(graph.value("attended", heads * width), rotated, kv, spec.scale, None, None, None)
        )
        latents = (Columns(mixed, head * width + rope_dim, rank) for head in range(heads))
        value_ups = _head_matrices(weights.tensor("value_up", heads * spec.value_dim, rank), heads)
        values = self._for_each_head(
            "head_outputs", graph.concatenate("attended_latents", *latents, depth=heads), value_ups
        )
        out = graph.concatenate("attn_out", values)
        for size, *stages in ((spec.value_dim, "attn_out"), (head_dim, "q_proj"), (width, "q_rope", "k_rope")):
            graph.divide_into_heads(size, *stages)
        return graph.linear("o_proj", out, weights.projection("attention_out", x.width, out.width, spec.bias))

    def _normed(self, name: str, part: Part, norm: Norm) -> Value:
        """Each run of as many columns as the norm is wide."""
        rows = self._graph.concatenate(f"cut_{name}", part, depth=part.width // norm.gain.shape[0])
        return self._graph.normalize(f"normed_{name}", rows, norm)

    def _for_each_head(self, name: str, x: Value, matrices: list[Tensor]) -> Value:
        """Each row of a token times a matrix of its own, which is a product with experts that are all chosen."""
        ids = np.tile(np.arange(x.depth, dtype=np.float32), (self._positions, 2))
        stacks = tuple((Projection(matrix, None),) for matrix in matrices)
        return self._graph.product(name, x, stacks, self._by_position("every_head", ids))

    def _by_position(self, name: str, rows: Floats) -> Value:
        if (table := views.of_array(name, rows)) not in self._tables:
            self._tables[table] = self._graph.emit(ops.Embed(self._graph.value(name, rows.shape[1]), table, 1.0, True))
        return self._tables[table]


def _head_matrices(matrix: Tensor, heads: int) -> list[Tensor]:
    rows = matrix.shape[0] // heads
    return [views.runs(matrix, head * rows, rows, matrix.shape[0]) for head in range(heads)]
