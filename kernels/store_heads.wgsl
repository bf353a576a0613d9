// Copies a step's keys and values into one part of a KV cache that is split by head. A workgroup takes one token.
{% set threads = 64 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/cache/" ~ cache_dtype ~ ".wgsl" %}

// Of a token's keys, and so of any values: in this part, and in the whole layer.
const OWN_QUADS = {{ kv_heads * head_dim // 4 }}u;
const ALL_QUADS = {{ all_kv_heads * head_dim // 4 }}u;

{{ binding() }} var<storage, read> staged: array<CachedQuad>;
{{ binding() }} var<storage, read_write> cache: array<CachedQuad>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup);
    if token >= batch.token_count {
        return;
    }
    let first = token * {{ halves }}u * ALL_QUADS + {{ first_kv_head * head_dim // 4 }}u;
    let start = batch.tokens[token].cache_slots[{{ pool }}] * {{ halves }}u * OWN_QUADS;
    for (var quad = thread; quad < {{ halves }}u * OWN_QUADS; quad += {{ threads }}u) {
        cache[start + quad] = staged[first + quad / OWN_QUADS * ALL_QUADS + quad % OWN_QUADS];
    }
}
