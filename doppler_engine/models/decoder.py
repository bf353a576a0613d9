"""The decoder, written once for every backend. A layer is a mixer (attention, or a recurrent block) and an FFN."""

import math
from dataclasses import replace

from doppler_engine.errors import InputError
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder, Graph
from doppler_engine.graph.parts import Columns, SoftCap, Value
from doppler_engine.models import ffn, recurrent
from doppler_engine.models.attention import AttentionBlocks
from doppler_engine.models.spec import LayerInputsSpec, LayerSpec, ModelSpec
from doppler_engine.models.weights import Weights


def build_decoder(spec: ModelSpec, weights: Weights, positions: int) -> Graph:
    """The model's graph. The head runs only on the positions whose logits are needed."""
    graph = Builder()
    attention = AttentionBlocks(graph, positions)
    embedding = weights.embedding()
    x = graph.emit(ops.Embed(graph.value("embedded", spec.hidden), embedding, spec.embedding_scale, by_position=False))
    if spec.learned_positions:
        table = weights.tensor("positions", spec.context, spec.hidden)
        places = graph.emit(ops.Embed(graph.like("places", x), table, 1.0, by_position=True))
        x = graph.add("placed", x, places, 1.0)
    graph.label(embed_out=x)
    layer_inputs = _layer_inputs(graph, spec, spec.layer_inputs, weights, x) if spec.layer_inputs else None
    for index, layer in enumerate(spec.layers):
        graph.layer = index
        x = _layer(graph, attention, spec, layer, weights.of_layer(index), x, layer_inputs)

    graph.layer = None
    graph.label(pre_final_norm=x)
    x = graph.select_outputs("outputs", x)
    x = graph.normalize("final_norm", x, weights.norm("final_norm", spec.hidden))
    x = graph.linear("logits", x, weights.head(embedding))
    if spec.logit_scale != 1 or spec.logit_cap:
        x = graph.activate("logits_final", x, SoftCap("softcap", spec.logit_scale, spec.logit_cap))
    graph.label(logits_final=x)
    weights.refuse_unused()
    return replace(graph.graph(), unused_tensors=weights.unused_patterns)


def _layer(
    graph: Builder,
    attention: AttentionBlocks,
    spec: ModelSpec,
    layer: LayerSpec,
    weights: Weights,
    x: Value,
    layer_inputs: Value | None,
) -> Value:
    def join(name: str, residual: Value, branch: Value, norm: str) -> Value:
        if spec.post_norms:
            branch = graph.normalize(norm, branch, weights.norm(norm, spec.hidden))
        return graph.add(name, residual, branch, spec.residual_scale)

    graph.label(attn_input=x)
    normed = graph.normalize("attn_normed", x, weights.norm("mixer_norm", spec.hidden)) if spec.pre_norms else x
    mixer = layer.mixer
    if mixer.name == "attention":
        mixed = attention.grouped(mixer, weights, normed)
    elif mixer.name == "latent_attention":
        mixed = attention.latent(mixer, weights, normed)
    elif mixer.name == "short_conv":
        mixed = recurrent.short_conv(graph, mixer, weights, normed)
    elif mixer.name == "delta_net":
        mixed = recurrent.delta_net(graph, mixer, weights, normed)
    else:
        mixed = recurrent.mamba2(graph, mixer, weights, normed)
    stream = join("post_attn", x, mixed, "mixer_post_norm")

    normed = source = x if spec.parallel_residual else stream
    if spec.pre_norms:
        normed = graph.normalize("ffn_normed", source, weights.norm("ffn_norm", spec.hidden))
        graph.label(ffn_in=normed)
    block = layer.ffn
    fed = (
        ffn.dense(graph, block, weights, normed)
        if block.name == "dense"
        else ffn.experts(graph, block, weights, normed, source)
    )
    x = join("post_ffn" if layer_inputs or spec.layer_scales else "layer_out", stream, fed, "ffn_post_norm")
    if spec.layer_inputs and layer_inputs:
        taken = _take_layer_input(graph, spec.layer_inputs, weights, x, layer_inputs)
        x = join("post_layer_input", x, taken, "layer_input_norm")
    if spec.layer_scales:
        x = graph.scale("layer_out", x, float(weights.tensor("layer_scale", 1).whole()[0]))
    graph.label(layer_out=x)
    return x


def _layer_inputs(graph: Builder, spec: ModelSpec, own: LayerInputsSpec, weights: Weights, embedded: Value) -> Value:
    """Per-layer embeddings: for each layer, a row of the token's own plus a projection of its main embedding."""
    if own.vocabulary < spec.vocabulary:
        raise InputError(f"config.json: only {own.vocabulary} of {spec.vocabulary} tokens have per-layer embeddings")
    layers = len(spec.layers)
    table = weights.tensor("layer_embedding", own.vocabulary, width := layers * own.width)
    rows = graph.emit(ops.Embed(graph.value("layer_embedded", width), table, math.sqrt(own.width), by_position=False))
    projection = weights.projection("layer_projection", width, spec.hidden, bias=False)
    projected = graph.scale(
        "layer_scaled", graph.linear("layer_projected", embedded, projection), 1 / math.sqrt(spec.hidden)
    )
    cut = graph.concatenate("layer_rows", projected, depth=layers)
    normed = graph.normalize("layer_rows_normed", cut, weights.norm("layer_projection_norm", own.width))
    both = graph.add("layer_sums", rows, graph.concatenate("layer_normed", normed), 1.0)
    return graph.scale("layer_inputs", both, math.sqrt(0.5))


def _take_layer_input(graph: Builder, spec: LayerInputsSpec, weights: Weights, x: Value, inputs: Value) -> Value:
    assert graph.layer is not None
    own = graph.concatenate("layer_input", Columns(inputs, graph.layer * spec.width, spec.width))
    gate = graph.linear("layer_input_gate", x, weights.projection("layer_input_gate", spec.width, x.width, bias=False))
    gated = graph.multiply("layer_input_gated", graph.activate("layer_input_act", gate, spec.activation), own)
    return graph.linear("layer_input_out", gated, weights.projection("layer_input_out", x.width, spec.width, False))
