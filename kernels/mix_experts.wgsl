// The weighted sum of a token's expert outputs, in the order of their rank. A workgroup takes one token.
{% set threads = 128 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/choices.wgsl" %}
{% include "fragments/output.wgsl" %}

const CHOSEN = {{ chosen }}u;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup);
    if token >= batch.token_count {
        return;
    }
    for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        var sum = Chunk();
{% for rank in range(chosen) %}
        sum = added(sum, scaled(load_x(token * CHOSEN + {{ rank }}u, chunk), weight_of(token, {{ rank }}u)));
{% endfor %}
        store(token, chunk, sum);
    }
}
