"""The decoder, written once for every backend."""

from functools import cache

from doppler_engine.graph.graph import Builder, Graph
from doppler_engine.graph.ops import Cache, Rotation, Value
from doppler_engine.models.rope import Rope
from doppler_engine.models.spec import AttentionSpec, GatedFfnSpec, ModelSpec
from doppler_engine.models.weights import Weights


def build_decoder(spec: ModelSpec, weights: Weights, positions: int, scoring: bool) -> Graph:
    """Scoring needs logits for nearly every token, and generation only for the last of each sequence."""
    graph = Builder()
    rotation = cache(Rope.rotation)
    embedding = weights.embedding()
    x = graph.embed("embed_out", embedding)
    for index, layer in enumerate(spec.layers):
        normed = graph.rms_norm(f"{index}.attn_normed", x, weights.norm("mixer_norm", index))
        mixed = _attention(graph, weights, index, layer.mixer, rotation(layer.mixer.rope, positions), normed)
        x = graph.add(f"{index}.post_attn", x, mixed)
        normed = graph.rms_norm(f"{index}.ffn_normed", x, weights.norm("ffn_norm", index))
        x = graph.add(f"{index}.layer_out", x, _gated_ffn(graph, weights, index, layer.ffn, normed))
    if not scoring:
        x = graph.select_outputs("pre_final_norm", x)
    x = graph.rms_norm("final_norm", x, weights.norm("final_norm", None))
    graph.linear("logits", x, weights.head(embedding))
    weights.refuse_unused()
    return graph.graph()


def _attention(
    graph: Builder, weights: Weights, layer: int, spec: AttentionSpec, rotation: Rotation, x: Value
) -> Value:
    def project(name: str, role: str, source: Value, width: int) -> Value:
        return graph.linear(f"{layer}.{name}", source, weights.projection(role, layer, width, source.width, spec.bias))

    kv = Cache(f"{layer}.cache", spec.kv_heads, spec.head_dim)
    queries = project("q_proj", "query", x, spec.heads * spec.head_dim)
    keys = project("k_proj", "key", x, spec.kv_heads * spec.head_dim)
    values = project("v_proj", "value", x, spec.kv_heads * spec.head_dim)
    queries = graph.rotate_and_store(f"{layer}.q_rope", queries, keys, values, rotation, kv)
    attended = graph.attend(f"{layer}.attn_out", queries, kv, spec.head_dim**-0.5)
    return project("o_proj", "attention_out", attended, x.width)


def _gated_ffn(graph: Builder, weights: Weights, layer: int, spec: GatedFfnSpec, x: Value) -> Value:
    gate = graph.linear(f"{layer}.ffn_gate", x, weights.projection("gate", layer, spec.width, x.width, spec.bias))
    up = graph.linear(f"{layer}.ffn_up", x, weights.projection("up", layer, spec.width, x.width, spec.bias))
    active = graph.swiglu(f"{layer}.ffn_act", gate, up)
    return graph.linear(f"{layer}.ffn_out", active, weights.projection("down", layer, x.width, spec.width, spec.bias))
