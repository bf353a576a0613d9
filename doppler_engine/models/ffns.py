"""The blocks that work on each token alone: a dense FFN, or routed experts."""

from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder
from doppler_engine.graph.parts import Value
from doppler_engine.models.spec import DenseSpec, ExpertsSpec
from doppler_engine.models.weights import Weights


def feed_forward(graph: Builder, spec: DenseSpec | ExpertsSpec, weights: Weights, x: Value) -> Value:
    return _dense(graph, spec, weights, x) if spec.name == "dense" else _experts(graph, spec, weights, x)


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
