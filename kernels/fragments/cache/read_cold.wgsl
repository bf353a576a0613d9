{% include "fragments/cache/cold.wgsl" %}

{{ binding() }} var<storage, read> cold: array<u32>;
{% for bits, words in cold_halves %}

fn load_cold_{{ loop.cycle("key", "value") }}(head_start: u32, quad: u32) -> vec4<f32> {
    let start = head_start + {{ 0 if loop.first else cold_halves[0][1] }}u;
{% if bits == 32 %}
    return bitcast<vec4<f32>>(vec4({% for word in range(4) %}cold[start + 4u * quad + {{ word }}u], {% endfor %}));
{% elif bits == 16 %}
    return from_cached(vec2(cold[start + 2u * quad], cold[start + 2u * quad + 1u]));
{% else %}
    let word = cold[start + quad / {{ 8 // bits }}u] >> (quad % {{ 8 // bits }}u * 16u);
    let codes = bitcast<vec4<i32>>(vec4(word) << (32u - vec4(1u, 2u, 3u, 4u) * {{ bits }}u)) >> vec4({{ 32 - bits }}u);
    return times4(vec4<f32>(codes), vec4(bitcast<f32>(cold[start + {{ words - 1 }}u])));
{% endif %}
}
{% endfor %}
