"""The feed-forward blocks: dense, or routed experts with an optional shared one."""

from dataclasses import replace

import numpy as np

from doppler_engine.artifacts import views
from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Activation, SigmoidRouting, Value
from doppler_engine.models.spec import DenseSpec, ExpertsSpec
from doppler_engine.models.weights import Weights


def dense(graph: Builder, spec: DenseSpec, weights: Weights, x: Value) -> Value:
    if spec.is_gated:
        stack = weights.stack({"gate": spec.width, "up": spec.width}, x.width, spec.bias)
        active = _gated(graph, spec, graph.linear("gate_and_up", x, *stack))
    else:
        up = graph.linear("ffn_up", x, weights.projection("up", spec.width, x.width, spec.bias))
        active = graph.activate("ffn_act", up, spec.activation)
    return graph.linear("ffn_out", active, weights.projection("down", x.width, spec.width, spec.bias))


def experts(graph: Builder, spec: ExpertsSpec, weights: Weights, x: Value, residual: Value) -> Value:
    """x is the `residual` after the FFN's norm."""
    routed = x
    if spec.branch_norms:
        routed = graph.normalize("experts_normed", residual, weights.norm("experts_norm", x.width))
    choices = _route(graph, spec, weights, residual if spec.branch_norms else x)
    each = [weights.of_expert(index, spec.count) for index in range(spec.count)]
    ups = tuple(own.stack({"expert_gate": spec.width, "expert_up": spec.width}, x.width, spec.bias) for own in each)
    downs = tuple(own.stack({"expert_down": x.width}, spec.width, spec.bias) for own in each)
    active = _gated(graph, spec, graph.product("gate_and_up", routed, ups, choices))
    outputs = graph.product("expert_outputs", active, downs, choices)
    mixed = graph.emit(
        ops.MixExperts(graph.like("routed_out" if spec.shared_width else "ffn_out", x), outputs, choices)
    )
    if not spec.shared_width:
        return mixed
    if spec.branch_norms:
        mixed = graph.normalize("routed_normed", mixed, weights.norm("experts_post_norm", x.width))
    return graph.add("ffn_out", mixed, _shared_expert(graph, spec, weights, x), 1.0)


def _route(graph: Builder, spec: ExpertsSpec, weights: Weights, x: Value) -> Value:
    sigmoid, scales = None, None
    if spec.branch_norms:
        norm, root = weights.norm("router_norm", x.width), np.float32(1 / np.sqrt(x.width))
        gain = views.computed(norm.gain, lambda gains: gains * root, norm.gain.shape)
        x, scales = (
            graph.normalize("router_normed", x, replace(norm, gain=gain)),
            weights.tensor("expert_scales", spec.count),
        )
    if spec.sigmoid:
        sigmoid = SigmoidRouting(
            weights.tensor("router_bias", spec.count), spec.sigmoid.groups, spec.sigmoid.chosen_groups
        )
        scales = views.of_array("expert scales", np.full(spec.count, spec.sigmoid.scale, np.float32))
    logits = graph.linear("router_logits", x, weights.projection("router", spec.count, x.width, spec.bias))
    choices = graph.emit(
        ops.TopKRouter(graph.value("choices", 2 * spec.chosen), logits, spec.normalize, sigmoid, scales)
    )
    ids, shares = choices.split(spec.chosen, spec.chosen)
    graph.label(expert_ids=ids, expert_weights=shares)
    return choices


def _shared_expert(graph: Builder, spec: ExpertsSpec, weights: Weights, x: Value) -> Value:
    width = spec.shared_width
    both = graph.linear(
        "shared_both", x, *weights.stack({"shared_gate": width, "shared_up": width}, x.width, spec.bias)
    )
    active = graph.emit(ops.Gate(graph.value("shared_act", width), both, spec.activation))
    out = graph.linear("shared_out", active, weights.projection("shared_down", x.width, width, spec.bias))
    if spec.shared_gate:
        logit = graph.linear("shared_logit", x, weights.projection("shared_router", 1, x.width, bias=False))
        out = graph.multiply("shared_gated", out, graph.activate("shared_weight", logit, Activation("sigmoid")))
    return (
        graph.normalize("shared_normed", out, weights.norm("shared_post_norm", x.width)) if spec.branch_norms else out
    )


def _gated(graph: Builder, spec: DenseSpec | ExpertsSpec, both: Value) -> Value:
    gate, up = both.split(spec.width, spec.width)
    graph.label(ffn_gate=gate, ffn_up=up)
    return graph.emit(ops.Gate(graph.value("ffn_act", spec.width, depth=both.depth), both, spec.activation))
