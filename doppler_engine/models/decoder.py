"""The decoder, written once for every backend. A layer is a mixer (attention, convolution or delta net) and an FFN."""

from dataclasses import replace
from functools import cache

from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder, Graph
from doppler_engine.graph.parts import KvCache, RecurrentState, RopeTable, SoftCap, Value
from doppler_engine.models.rope import RopeSpec
from doppler_engine.models.spec import AttentionSpec, DeltaNetSpec, DenseSpec, ExpertsSpec, ModelSpec, ShortConvSpec
from doppler_engine.models.weights import Weights


def _attention(graph: Builder, spec: AttentionSpec, weights: Weights, x: Value, rotation: RopeTable | None) -> Value:
    wide, narrow = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    widths = {"query": wide, "key": narrow, "value": narrow} | ({"output_gate": wide} if spec.output_gate else {})
    projected = graph.linear("qkv", x, *weights.stack(widths, x.width, spec.qkv_bias))
    queries, keys, values, gate = projected.split(wide, narrow, narrow, wide)
    graph.label(q_proj=queries, k_proj=keys, v_proj=values)

    kv = KvCache(f"{graph.layer}.cache", spec.kv_heads, spec.head_dim, spec.window)
    norms = None
    if spec.head_norms:
        norms = weights.norm("query_norm", spec.head_dim), weights.norm("key_norm", spec.head_dim)
    rotated = graph.emit(ops.RopeAndCache(graph.value("rotated", wide + narrow), projected, norms, rotation, kv))
    queries, keys = rotated.split(wide, narrow)
    graph.label(q_rope=queries, k_rope=keys)

    sinks = weights.tensor("sinks", spec.heads) if spec.sinks else None
    out = graph.value("attn_out", wide)
    graph.emit(ops.Attention(out, rotated, kv, spec.scale, spec.cap, sinks, gate if spec.output_gate else None))
    return graph.linear("o_proj", out, weights.projection("attention_out", x.width, wide, spec.out_bias))


def _short_conv(graph: Builder, spec: ShortConvSpec, weights: Weights, x: Value) -> Value:
    width = x.width
    projected = graph.linear("conv_in_proj", x, weights.projection("conv_in", 3 * width, width, spec.bias))
    before, after, signal = projected.split(width, width, width)
    taps = weights.tensor("conv", width, 1, spec.taps)
    bias = weights.bias("conv", width) if spec.bias else None
    state = RecurrentState(f"{graph.layer}.history", (spec.taps - 1, width))
    out = graph.emit(ops.Convolve(graph.like("conv_out", x), signal, taps, bias, before, after, state))
    return graph.linear("o_proj", out, weights.projection("conv_out", width, width, spec.bias))


def _delta_net(graph: Builder, spec: DeltaNetSpec, weights: Weights, x: Value) -> Value:
    heads, inner = spec.value_heads, spec.value_heads * spec.value_dim
    channels = 2 * spec.key_heads * spec.key_dim + inner
    widths = {"delta_qkv": channels, "delta_gate": inner, "delta_strength": heads, "delta_step": heads}
    projected = graph.linear("delta_in", x, *weights.stack(widths, x.width, bias=False))
    qkv, gate, strengths, steps = projected.split(*widths.values())
    graph.label(linear_qkv_proj=qkv, linear_z_proj=gate, linear_b_proj=strengths, linear_a_proj=steps)

    taps = weights.tensor("conv", channels, 1, spec.taps)
    history = RecurrentState(f"{graph.layer}.history", (spec.taps - 1, channels))
    mixed = graph.emit(ops.Convolve(graph.value("conv_out", channels), qkv, taps, None, None, None, history))
    rates, bias = weights.tensor("delta_log_rates", heads), weights.tensor("delta_step_bias", heads)
    memory = RecurrentState(f"{graph.layer}.memory", (heads, spec.key_dim, spec.value_dim))
    core = graph.value("linear_core_out", inner)
    graph.emit(ops.DeltaScan(core, mixed, strengths, steps, rates, bias, spec.key_heads, memory))
    # Unlike the model's other norms, this one stores its gain as it is.
    norm = replace(weights.norm("delta_norm", spec.value_dim), gain_offset=0.0)
    out = graph.emit(ops.GatedHeadNorm(graph.like("attn_out", core), core, gate, norm))
    return graph.linear("o_proj", out, weights.projection("delta_out", x.width, inner, bias=False))


def _dense(graph: Builder, spec: DenseSpec, weights: Weights, x: Value) -> Value:
    if spec.is_gated:
        stack = weights.stack({"gate": spec.width, "up": spec.width}, x.width, spec.bias)
        active = _gated(graph, spec, graph.linear("gate_and_up", x, *stack))
    else:
        up = graph.linear("ffn_up", x, weights.projection("up", spec.width, x.width, spec.bias))
        active = graph.emit(ops.Activate(graph.like("ffn_act", up), up, spec.activation))
    return graph.linear("ffn_out", active, weights.projection("down", x.width, spec.width, spec.bias))


def _experts(graph: Builder, spec: ExpertsSpec, weights: Weights, x: Value) -> Value:
    logits = graph.linear("router_logits", x, weights.projection("router", spec.count, x.width, spec.bias))
    choices = graph.emit(ops.TopKRouter(graph.value("choices", 2 * spec.chosen), logits, spec.normalize))
    ids, shares = choices.split(spec.chosen, spec.chosen)
    graph.label(expert_ids=ids, expert_weights=shares)

    experts = [weights.of_expert(index, spec.count) for index in range(spec.count)]
    ups = tuple(own.stack({"expert_gate": spec.width, "expert_up": spec.width}, x.width, spec.bias) for own in experts)
    downs = tuple(own.stack({"expert_down": x.width}, spec.width, spec.bias) for own in experts)
    active = _gated(graph, spec, graph.product("gate_and_up", x, ups, choices))
    outputs = graph.product("expert_outputs", active, downs, choices)
    return graph.emit(ops.MixExperts(graph.like("ffn_out", x), outputs, choices))


def _gated(graph: Builder, spec: DenseSpec | ExpertsSpec, both: Value) -> Value:
    gate, up = both.split(spec.width, spec.width)
    graph.label(ffn_gate=gate, ffn_up=up)
    return graph.emit(ops.Gate(graph.value("ffn_act", spec.width, depth=both.depth), both, spec.activation))


def build_decoder(spec: ModelSpec, weights: Weights, positions: int) -> Graph:
    """The model's graph. The head runs only on the positions whose logits are needed."""
    graph = Builder()
    rotation = cache(RopeSpec.rotation)  # layers share their tables
    embedding = weights.embedding()
    x = graph.emit(ops.Embed(graph.value("embedded", spec.hidden), embedding, spec.embedding_scale, by_position=False))
    if spec.learned_positions:
        table = weights.tensor("positions", spec.context, spec.hidden)
        places = graph.emit(ops.Embed(graph.like("places", x), table, 1.0, by_position=True))
        x = graph.add("placed", x, places, 1.0)
    graph.label(embed_out=x)

    def join(name: str, residual: Value, branch: Value, own: Weights, norm: str) -> Value:
        if spec.sandwich_norms:
            branch = graph.normalize(norm, branch, own.norm(norm, spec.hidden))
        return graph.add(name, residual, branch, spec.residual_scale)

    for index, layer in enumerate(spec.layers):
        graph.layer, own = index, weights.of_layer(index)
        graph.label(attn_input=x)
        normed = graph.normalize("attn_normed", x, own.norm("mixer_norm", spec.hidden))
        match layer.mixer:
            case AttentionSpec(rope=rope):
                mixed = _attention(graph, layer.mixer, own, normed, rotation(rope, positions) if rope else None)
            case ShortConvSpec():
                mixed = _short_conv(graph, layer.mixer, own, normed)
            case DeltaNetSpec():
                mixed = _delta_net(graph, layer.mixer, own, normed)
        x = join("post_attn", x, mixed, own, "mixer_post_norm")
        normed = graph.normalize("ffn_normed", x, own.norm("ffn_norm", spec.hidden))
        graph.label(ffn_in=normed)
        ffn = layer.ffn
        fed = _dense(graph, ffn, own, normed) if ffn.name == "dense" else _experts(graph, ffn, own, normed)
        x = join("layer_out", x, fed, own, "ffn_post_norm")

    graph.layer = None
    graph.label(pre_final_norm=x)
    x = graph.select_outputs("outputs", x)
    x = graph.normalize("final_norm", x, weights.norm("final_norm", spec.hidden))
    x = graph.linear("logits", x, weights.head(embedding))
    if spec.logit_scale != 1 or spec.logit_cap:
        x = graph.emit(
            ops.Activate(graph.like("logits_final", x), x, SoftCap("softcap", spec.logit_scale, spec.logit_cap))
        )
    graph.label(logits_final=x)
    weights.refuse_unused()
    return replace(graph.graph(), unused_tensors=weights.unused_patterns)
