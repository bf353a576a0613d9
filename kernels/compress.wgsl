// Copies a step's keys and values from the hot tier to the cold one. A thread takes one head of one token.
{% include "fragments/common.wgsl" %}
{% include "fragments/cache/" ~ cache_dtype ~ ".wgsl" %}
{% include "fragments/cache/cold.wgsl" %}

const KV_HEADS = {{ kv_heads }}u;
const QUADS = {{ head_dim // 4 }}u;
const NAN_BITS = 0x7fc00000u;

{{ binding() }} var<storage, read> cache: array<CachedQuad>;
{{ binding() }} var<storage, read_write> cold: array<u32>;
{% for bits, words in cold_halves %}

fn store_{{ loop.cycle("key", "value") }}(source: u32, start: u32) {
{% if bits > 8 %}
    for (var word = 0u; word < {{ words }}u; word++) {
        cold[start + word] = bitcast<u32>(cache[source + word / {{ bits // 8 }}u][word % {{ bits // 8 }}u]);
    }
{% else %}
    // Magnitudes are ordered as their bits are, with NaN above them all.
    var largest = vec4(0u);
    for (var quad = 0u; quad < QUADS; quad++) {
        largest = max(largest, bitcast<vec4<u32>>(from_cached(cache[source + quad])) & vec4(0x7fffffffu));
    }
    let peak = bitcast<f32>(max(max(largest.x, largest.y), max(largest.z, largest.w)));
    let scale = times(peak, f32({{ 1 / (2 ** (bits - 1) - 1) }}));
    let inverse = vec4(reciprocal(select(1.0, scale, scale > 0.0)));
    cold[start + {{ words - 1 }}u] = select(NAN_BITS, bitcast<u32>(scale), is_finite(peak));
    var word = 0u;
    for (var quad = 0u; quad < QUADS; quad++) {
        let codes = vec4<i32>(round(times4(from_cached(cache[source + quad]), inverse)));
        let fields = (bitcast<vec4<u32>>(codes) & vec4({{ 2 ** bits - 1 }}u)) << (vec4(0u, 1u, 2u, 3u) * {{ bits }}u);
        let packed = fields.x | fields.y | fields.z | fields.w;
        word = select(word | (packed << 16u), packed, quad % {{ 8 // bits }}u == 0u);
        cold[start + quad / {{ 8 // bits }}u] = word;
    }
{% endif %}
}
{% endfor %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let item = group_index(workgroup) * {{ threads }}u + thread;
    let token = item / KV_HEADS;
    if token >= batch.token_count {
        return;
    }
    let source = (batch.tokens[token].cache_slots[{{ pool }}] * {{ halves }}u * KV_HEADS + item % KV_HEADS) * QUADS;
    let start = cold_start(batch.tokens[token].cache_slots[{{ cold_pool }}], item % KV_HEADS);
    store_key(source, start);
{% if halves == 2 %}
    store_value(source + KV_HEADS * QUADS, start + {{ cold_halves[0][1] }}u);
{% endif %}
}
