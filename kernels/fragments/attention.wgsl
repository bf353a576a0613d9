// Reading queries and the paged cache. A cache slot holds all of a token's key heads, then all its value heads.
{% include "fragments/common.wgsl" %}
{% include "fragments/curves.wgsl" %}
{% include "fragments/heads.wgsl" %}
{% include "fragments/cache/" ~ cache_dtype ~ ".wgsl" %}

const KV_HEADS = {{ kv_heads }}u;
const PAGE_SIZE = {{ page_size }}u;
// A score is SCALE times what `capped` gives.
const SCALE = f32({{ 1 if cap else scale }});

{{ binding() }} var<storage, read> queries: array<vec4<f32>>;
{{ binding() }} var<storage, read> cache: array<CachedQuad>;

fn query_start(token: u32, head: u32) -> u32 {
    return token * {{ queries_stride // 4 }}u + head * QUADS;
}

fn capped(product: f32) -> f32 {
    return {{ "soft_cap(product * f32(%r), f32(%r))" % (scale, cap) if cap else "product" }};
}

// Where the key that query head `head` sees at `position` starts.
fn key_start(sequence: u32, position: u32, head: u32) -> u32 {
    let table = sequence * {{ batch.pools }}u + {{ pool }}u;
    let page = batch.page_tables[table * {{ pages_per_sequence }}u + position / PAGE_SIZE];
    let slot = page * PAGE_SIZE + position % PAGE_SIZE;
    return (slot * 2u * KV_HEADS + head / (HEADS / KV_HEADS)) * QUADS;
}

fn load_key(start: u32, quad: u32) -> vec4<f32> {
    return from_cached(cache[start + quad]);
}

fn load_value(start: u32, quad: u32) -> vec4<f32> {
    return from_cached(cache[start + KV_HEADS * QUADS + quad]);
}
