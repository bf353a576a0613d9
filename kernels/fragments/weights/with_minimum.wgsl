// 32 codes share an integer scale and minimum, and 256 share an f16 factor for each of the two.
{% set scale_planes = [("minor", planes[2], 4, 2), ("major", planes[3], 32, 1)] %}
{% include "fragments/weights/affine.wgsl" %}

fn factors(stored: StoredChunk) -> vec2<f32> {
    return unpack2x16float(stored.major) * vec2<f32>(vec2(stored.minor, stored.minor >> 8u) & vec2(0xffu));
}
