// 32 codes share a word: an f32 scale, whose lowest four bits hold the code of zero.
{% set code_bits = 4 %}
{% set scale_planes = [("major", planes[3], 4, 1)] %}
{% include "fragments/weights/affine.wgsl" %}

fn factors(stored: StoredChunk) -> vec2<f32> {
    let scale = bitcast<f32>(stored.major & 0xfffffff0u);
    return vec2(scale, scale * f32(stored.major & 15u));
}
