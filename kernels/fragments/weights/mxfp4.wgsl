// A code is a sign and one of eight magnitudes. 32 codes share an exponent.
{% set code_bits = 4 %}
{% set scale_planes = [("major", planes[3], 4, 4)] %}
{% include "fragments/weights/planes.wgsl" %}

const DOUBLED_MAGNITUDES = 0xc8643210u;

fn doubled_values(quad: u32) -> vec4<f32> {
    let codes = vec4(quad) >> vec4(0u, 8u, 16u, 24u);
    let magnitudes = vec4<f32>((vec4(DOUBLED_MAGNITUDES) >> ((codes & vec4(7u)) << vec4(2u))) & vec4(15u));
    return select(magnitudes, -magnitudes, (codes & vec4(8u)) != vec4(0u));
}

fn decode(stored: StoredChunk) -> Chunk {
    let codes = codes_of(stored);
    return scaled(Chunk(doubled_values(codes.x), doubled_values(codes.y)), bitcast<f32>((stored.major & 0xffu) << 23u) * 0.5);
}
