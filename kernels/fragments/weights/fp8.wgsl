// A code is an E4M3 float. 128 codes share an f32 scale.
{% set code_bits = 8 %}
{% set scale_planes = [("major", planes[3], 16, 1)] %}
{% include "fragments/weights/planes.wgsl" %}

// With a fifth bit of exponent a code is an f16, of 1 / 256 of its value.
fn small_values(quad: u32) -> vec4<f32> {
    let even = unpack2x16float(((quad & 0x007f007fu) << 7u) | ((quad & 0x00800080u) << 8u));
    let odd = unpack2x16float(((quad & 0x7f007f00u) >> 1u) | (quad & 0x80008000u));
    return vec4(even.x, odd.x, even.y, odd.y);
}

fn decode(stored: StoredChunk) -> Chunk {
    let codes = codes_of(stored);
    return scaled(Chunk(small_values(codes.x), small_values(codes.y)), times(bitcast<f32>(stored.major), 256.0));
}
