// RMSNorm on its own, ahead of a tiled product. A workgroup takes one token.
{% set threads = 128 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/norm.wgsl" %}
{% include "fragments/workgroup_sum.wgsl" %}

{{ binding() }} var<storage, read_write> out: array<Chunk>;

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let token = group_index(invocation);
    if token >= batch.{{ "token_count" if axis == "tokens" else "output_count" }} {
        return;
    }
    var squares = 0.0;
    for (var chunk = invocation.thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        let values = load_x(token, chunk);
        squares = add_chunk_dot(squares, values, values);
    }
    let scale = inverse_rms(workgroup_sum(invocation.thread, squares));
    for (var chunk = invocation.thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        let values = load_x(token, chunk);
        out[token * CHUNKS + chunk] = with_gain(Chunk(values.low * scale, values.high * scale), gain[chunk]);
    }
}
