"""The decoder, written once for every backend."""

from doppler_engine.graph import ops
from doppler_engine.graph.graph import Builder, Graph
from doppler_engine.graph.parts import SoftCap, Value
from doppler_engine.models.blocks import Mixers, feed_forward
from doppler_engine.models.spec import ModelSpec
from doppler_engine.models.weights import Weights


def build_decoder(spec: ModelSpec, weights: Weights, positions: int) -> Graph:
    """The head runs only on the tokens from which one is drawn."""
    graph = Builder()
    mixers = Mixers(graph, positions)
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
        x = join("post_attn", x, mixers.mix(layer.mixer, own, normed), own, "mixer_post_norm")
        normed = graph.normalize("ffn_normed", x, own.norm("ffn_norm", spec.hidden))
        graph.label(ffn_in=normed)
        x = join("layer_out", x, feed_forward(graph, layer.ffn, own, normed), own, "ffn_post_norm")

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
    return graph.graph()
