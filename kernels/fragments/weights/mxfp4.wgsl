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

fn signed_bytes(quad: u32) -> u32 {
    let codes = vec4(quad) >> vec4(0u, 8u, 16u, 24u);
    let bytes = ((vec4(DOUBLED_MAGNITUDES) >> ((codes & vec4(7u)) << vec4(2u))) & vec4(15u)) << vec4(0u, 8u, 16u, 24u);
    let negative = (quad >> 3u) & 0x01010101u;
    // 128 plus or minus each magnitude, which never carries.
    return (((bytes.x | bytes.y | bytes.z | bytes.w) ^ (negative * 0x7fu)) + (0x80808080u - negative * 0x7fu)) ^ 0x80808080u;
}

fn integers_of(stored: StoredChunk) -> vec2<u32> {
    let codes = codes_of(stored);
    return vec2(signed_bytes(codes.x), signed_bytes(codes.y));
}

fn factors(stored: StoredChunk) -> vec2<f32> {
    return vec2(times(bitcast<f32>((stored.major & 0xffu) << 23u), 0.5), 0.0);
}

fn decode(stored: StoredChunk) -> Chunk {
    let codes = codes_of(stored);
    return scaled(Chunk(doubled_values(codes.x), doubled_values(codes.y)), factors(stored).x);
}
