"""The mixers that carry a state in place of a KV cache: the short convolution, the delta net and Mamba-2."""

from dataclasses import replace

from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Activation, RecurrentState, Value
from doppler_engine.models.spec import DeltaNetSpec, Mamba2Spec, ShortConvSpec
from doppler_engine.models.weights import Weights


def short_conv(graph: Builder, spec: ShortConvSpec, weights: Weights, x: Value) -> Value:
    width = x.width
    projected = graph.linear("conv_in_proj", x, weights.projection("conv_in", 3 * width, width, spec.bias))
    before, after, signal = projected.split(width, width, width)
    taps = weights.tensor("conv", width, 1, spec.taps)
    bias = weights.bias("conv", width) if spec.bias else None
    state = RecurrentState(f"{graph.layer}.history", (spec.taps - 1, width))
    out = graph.emit(ops.Convolve(graph.like("conv_out", x), signal, taps, bias, before, after, state))
    return graph.linear("o_proj", out, weights.projection("conv_out", width, width, spec.bias))


def delta_net(graph: Builder, spec: DeltaNetSpec, weights: Weights, x: Value) -> Value:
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
    graph.divide_into_heads(spec.value_dim, "attn_out", "linear_z_proj", "linear_core_out")
    # Unlike the model's other norms, this one stores its gain as it is.
    norm = replace(weights.norm("delta_norm", spec.value_dim), gain_offset=0.0)
    out = graph.emit(ops.GatedHeadNorm(graph.like("attn_out", core), core, gate, norm))
    return graph.linear("o_proj", out, weights.projection("delta_out", x.width, inner, bias=False))


def mamba2(graph: Builder, spec: Mamba2Spec, weights: Weights, x: Value) -> Value:
    heads, inner = spec.heads, spec.heads * spec.head_dim
    channels = inner + 2 * spec.state_size
    projected = graph.linear(
        "mamba_in", x, weights.projection("mamba_in", inner + channels + heads, x.width, spec.bias)
    )
    gate, signal, steps = projected.split(inner, channels, heads)
    graph.label(linear_z_proj=gate, linear_qkv_proj=signal, linear_a_proj=steps)

    taps = weights.tensor("conv", channels, 1, spec.taps)
    bias = weights.bias("conv", channels) if spec.conv_bias else None
    history = RecurrentState(f"{graph.layer}.history", (spec.taps - 1, channels))
    mixed = graph.emit(ops.Convolve(graph.value("conv_out", channels), signal, taps, bias, None, None, history))
    rates, step_bias, skips = (
        weights.tensor(role, heads) for role in ("mamba_log_rates", "mamba_step_bias", "mamba_skips")
    )
    memory = RecurrentState(f"{graph.layer}.memory", (heads, spec.state_size, spec.head_dim))
    core = graph.value("linear_core_out", inner)
    graph.emit(ops.SelectiveScan(core, mixed, steps, rates, step_bias, skips, memory))
    graph.divide_into_heads(spec.head_dim, "attn_out", "linear_z_proj", "linear_core_out")
    both = graph.concatenate("gate_and_core", gate, core)
    gated = graph.emit(ops.Gate(graph.like("gated_core", core), both, Activation("silu")))
    out = graph.normalize("attn_out", gated, weights.norm("mamba_norm", inner))
    return graph.linear("o_proj", out, weights.projection("mamba_out", x.width, inner, spec.bias))
