// Copies each token's row of the embedding. A workgroup takes one token, if its row is in this segment.
{% set threads = 128 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/matrix.wgsl" %}

{{ binding() }} var<storage, read> last_drawn: array<u32>;
{{ binding() }} var<storage, read_write> out: array<Chunk>;

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let token = group_index(invocation);
    if token >= batch.token_count {
        return;
    }
    let given = batch.tokens[token].id;
    let id = select(given, last_drawn[batch.tokens[token].sequence], given == {{ last_drawn_mark }}u);
    if id < FIRST_ROW || id - FIRST_ROW >= ROWS {
        return;
    }
    for (var chunk = invocation.thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        out[token * CHUNKS + chunk] = decode(load_weights(id - FIRST_ROW, chunk));
    }
}
