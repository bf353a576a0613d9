// Reading queries and the paged KV cache. A slot holds all of a token's key heads, then any value heads.
{% include "fragments/common.wgsl" %}
{% include "fragments/heads.wgsl" %}
{% include "fragments/cache/" ~ cache_dtype ~ ".wgsl" %}

const KV_HEADS = {{ kv_heads }}u;
const PAGE_SIZE = {{ page_size }}u;

{{ binding() }} var<storage, read> queries: array<vec4<f32>>;
{{ binding() }} var<storage, read> cache: array<CachedQuad>;

fn query_start(token: u32, head: u32) -> u32 {
    return token * {{ queries_stride // 4 }}u + {{ queries_start // 4 }}u + head * QUADS;
}

{% include "fragments/scores.wgsl" %}

fn slot_of(sequence: u32, pool: u32, position: u32) -> u32 {
    let table = sequence * {{ batch.pools }}u + pool;
    return batch.page_tables[table * {{ pages_per_sequence }}u + position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
}

fn hot_start(slot: u32, head: u32) -> u32 {
    return (slot * {{ halves }}u * KV_HEADS + head / (HEADS / KV_HEADS)) * QUADS;
}
{% if hot_window %}

{% include "fragments/cache/read_cold.wgsl" %}

// Marks a start as one in the cold tier.
const COLD = 0x80000000u;
{% endif %}

// Where the key that query head `head` sees at `position` starts.
fn key_start(sequence: u32, position: u32, head: u32, is_cold: bool) -> u32 {
{% if hot_window %}
    if is_cold {
        return COLD | cold_start(slot_of(sequence, {{ cold_pool }}u, position), head / (HEADS / KV_HEADS));
    }
{% endif %}
    return hot_start(slot_of(sequence, {{ pool }}u, position), head);
}
{% for half in ("key", "value") %}

fn load_{{ half }}(start: u32, quad: u32) -> vec4<f32> {
{% if hot_window %}
    if start >= COLD {
        return load_cold_{{ half if halves == 2 else "key" }}(start - COLD, quad);
    }
{% endif %}
    return from_cached(cache[start + {{ loop.index0 % halves }}u * KV_HEADS * QUADS + quad]);
}
{% endfor %}
