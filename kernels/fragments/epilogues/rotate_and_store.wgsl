// Pairs run through the queries, then the keys, then the values. Queries and keys stay in pair order,
// which their dot product does not notice.
{% include "fragments/cache/" ~ cache_dtype ~ ".wgsl" %}

const HEAD_PAIRS = {{ head_dim // 2 }}u;
const QUERY_PAIRS = {{ heads }}u * HEAD_PAIRS;
const KEY_PAIRS = {{ kv_heads }}u * HEAD_PAIRS;

{{ binding() }} var<storage, read> turns: array<vec2<f32>>;
{{ binding() }} var<storage, read_write> out: array<vec2<f32>>;
{{ binding() }} var<storage, read_write> cache: array<CachedPair>;

fn epilogue(token: u32, pair: u32, values: vec2<f32>) {
    var result = values;
    if pair < QUERY_PAIRS + KEY_PAIRS {
        let turn = turns[batch.tokens[token].position * HEAD_PAIRS + pair % HEAD_PAIRS];
        result = fma(values, turn.xx, vec2(-values.y, values.x) * turn.y);
    }
    if pair < QUERY_PAIRS {
        out[token * (OUT_STRIDE / 2u) + pair] = result;
    } else {
        cache[batch.tokens[token].cache_slot * 2u * KEY_PAIRS + pair - QUERY_PAIRS] = to_cached(result);
    }
}
