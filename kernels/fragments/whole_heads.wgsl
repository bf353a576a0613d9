// A row x of queries, keys and values, for a workgroup that takes one head. `eps` is none if heads have no norms.
const ROTATED_HEADS = {{ heads + kv_heads }}u;
const ALL_HEADS = {{ heads + halves * kv_heads }}u;
{% if eps is none %}
const HEAD_DIM = {{ head_dim }}u;

{{ binding() }} var<storage, read> x: array<f32>;
{% else %}
{% include "fragments/head_norm.wgsl" %}

// The gains of the query norm, then those of the key norm.
{{ binding() }} var<storage, read> gains: array<f32>;

fn gain_of(head: u32, element: u32) -> f32 {
    return gains[element + select(HEAD_DIM, 0u, head < {{ heads }}u)];
}
{% endif %}

fn elements_of(head: u32, pair: u32) -> vec2<u32> {
{% if not is_interleaved %}
    if head < ROTATED_HEADS && pair < {{ rope_pairs }}u {
        return vec2(pair, pair + {{ rope_pairs }}u);
    }
{% endif %}
    return vec2(2u * pair, 2u * pair + 1u);
}
