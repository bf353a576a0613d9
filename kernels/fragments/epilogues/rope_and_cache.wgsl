// Applies RoPE and writes the KV cache. Pairs run through the queries, then the keys, then the values.
// Queries and keys keep each pair's elements adjacent, which does not change their dot product.
{% include "fragments/cache/" ~ cache_dtype ~ ".wgsl" %}

const HEAD_PAIRS = {{ head_dim // 2 }}u;
const QUERY_PAIRS = {{ heads }}u * HEAD_PAIRS;
const KEY_PAIRS = {{ kv_heads }}u * HEAD_PAIRS;

{% if rope_pairs %}
{{ binding() }} var<storage, read> rope_table: array<vec2<f32>>;
{% endif %}
{{ binding() }} var<storage, read_write> out: array<vec2<f32>>;
{{ binding() }} var<storage, read_write> cache: array<CachedPair>;

fn epilogue(token: u32, pair: u32, values: vec2<f32>) {
    var result = values;
    if pair < QUERY_PAIRS + KEY_PAIRS {
{% if rope_pairs %}
        if pair % HEAD_PAIRS < {{ rope_pairs }}u {
            let cos_sin = rope_table[batch.tokens[token].position * {{ rope_pairs }}u + pair % HEAD_PAIRS];
            let terms = times4(values.xyyx, cos_sin.xyxy);
            result = vec2(plus(terms.x, -terms.y), plus(terms.z, terms.w));
        }
{% endif %}
        out[token * {{ out_stride // 2 }}u + pair] = result;
    }
    if pair >= QUERY_PAIRS {
        cache[batch.tokens[token].cache_slots[{{ pool }}] * 2u * KEY_PAIRS + pair - QUERY_PAIRS] = to_cached(result);
    }
}
