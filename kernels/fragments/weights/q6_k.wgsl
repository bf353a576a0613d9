// 16 codes share a signed integer scale, and 256 share an f16 factor for it.
{% set code_bits = 6 %}
{% set scale_planes = [("minor", planes[2], 2, 4), ("major", planes[3], 32, 2)] %}
{% include "fragments/weights/affine.wgsl" %}

fn factors(stored: StoredChunk) -> vec2<f32> {
    let scale = unpack2x16float(stored.major).x * f32(bitcast<i32>(stored.minor << 24u) >> 24u);
    return vec2(scale, scale * 32.0);
}
