// 32 codes share an f16 scale, and the middle code is zero.
{% set scale_planes = [("major", planes[3], 4, 2)] %}
{% include "fragments/weights/affine.wgsl" %}

fn factors(stored: StoredChunk) -> vec2<f32> {
    let scale = unpack2x16float(stored.major).x;
    return vec2(scale, scale * {{ 2 ** (code_bits - 1) }}.0);
}
