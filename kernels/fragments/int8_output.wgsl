// Quantising a row a block at a time, as backends/int8.py does.
{% include "fragments/int8_layout.wgsl" %}

{{ binding() }} var<storage, read_write> out: array<vec2<u32>>;

// Clamped, since `store_block` drops what lies past the end.
fn chunk_of(block: u32, place: u32) -> u32 {
    return min(4u * block + place, CHUNKS - 1u);
}

// Floats without a sign are ordered as their bits are, and a NaN's come last.
fn magnitudes(values: vec4<f32>) -> vec4<u32> {
    return bitcast<vec4<u32>>(values) & vec4(0x7fffffffu);
}

fn packed_codes(values: vec4<f32>, inverse: f32) -> u32 {
    let bytes = (bitcast<vec4<u32>>(mad4(values, vec4(inverse), vec4(ROUNDER))) & vec4(0xffu)) << vec4(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn store_block(row: u32, block: u32{% for chunk in range(4) %}, chunk_{{ chunk }}: Chunk{% endfor %}) {
    var peaks = magnitudes(vec4(f32({{ int8.LEAST_PEAK }})));
{% for quad in range(8) %}
{% set values = "chunk_%d.%s" % (quad // 2, ("low", "high")[quad % 2]) %}
{% if columns % 32 %}
    let quad_{{ quad }} = select(vec4(0.0), {{ values }}, vec4(0u, 1u, 2u, 3u) + 32u * block + {{ 4 * quad }}u < vec4(COLUMNS));
{% else %}
    let quad_{{ quad }} = {{ values }};
{% endif %}
    peaks = max(peaks, magnitudes(quad_{{ quad }}));
{% endfor %}
    let scale = times(bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))), f32({{ 1 / int8.LARGEST_CODE }}));
    let inverse = reciprocal(scale);
    let place = row * ROW_BLOCKS + block;
    var sum = i32(0);
{% for chunk in range(4) %}
    let codes_{{ chunk }} = vec2(packed_codes(quad_{{ 2 * chunk }}, inverse), packed_codes(quad_{{ 2 * chunk + 1 }}, inverse));
    out[4u * place + {{ chunk }}u] = codes_{{ chunk }};
    sum += dot4I8Packed(codes_{{ chunk }}.x, 0x01010101u) + dot4I8Packed(codes_{{ chunk }}.y, 0x01010101u);
{% endfor %}
    out[4u * ALL_BLOCKS + place] = bitcast<vec2<u32>>(vec2(scale, f32(sum)));
}
