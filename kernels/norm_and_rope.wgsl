// Applies the head norms and RoPE to queries and keys, and writes the KV cache. A workgroup takes one head of a token.
{% set threads = 32 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/head_norm.wgsl" %}
{% include "fragments/epilogues/rope_and_cache.wgsl" %}

const ALL_HEADS = {{ heads + 2 * kv_heads }}u;

// The gains of the query norm, then those of the key norm.
{{ binding() }} var<storage, read> gains: array<f32>;

fn elements_of(pair: u32) -> vec2<u32> {
{% if not is_interleaved %}
    if pair < {{ rope_pairs }}u {
        return vec2(pair, pair + {{ rope_pairs }}u);
    }
{% endif %}
    return vec2(2u * pair, 2u * pair + 1u);
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) / ALL_HEADS;
    let head = group_index(workgroup) % ALL_HEADS;
    if token >= batch.token_count {
        return;
    }
    let start = token * {{ x_stride }}u + head * HEAD_DIM;
    let scale = inverse_head_rms(thread, start);
    for (var pair = thread; pair < HEAD_PAIRS; pair += {{ threads }}u) {
        var values = vec2(x[start + 2u * pair], x[start + 2u * pair + 1u]);
        if head < {{ heads + kv_heads }}u {
            let elements = elements_of(pair);
            let gain = elements + select(HEAD_DIM, 0u, head < {{ heads }}u);
            values.x = times(times(x[start + elements.x], scale), gains[gain.x]);
            values.y = times(times(x[start + elements.y], scale), gains[gain.y]);
        }
        epilogue(token, head * HEAD_PAIRS + pair, values);
    }
}
