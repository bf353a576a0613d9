// A format whose weights are scale * code - offset. It defines `factors`, which gives those two.
{% include "fragments/weights/planes.wgsl" %}

// For int8: a signed byte for each code. Adding and then flipping the top bit subtracts without a borrow.
fn integers_of(stored: StoredChunk) -> vec2<u32> {
{% if layouts[format].zero_code %}
    return (codes_of(stored) + vec2({{ (128 - layouts[format].zero_code) * 16843009 }}u)) ^ vec2(0x80808080u);
{% else %}
    return codes_of(stored);
{% endif %}
}

// A code stays where it is in its word. Under the right exponent it counts in ones, above a power of two that is then
// taken off. That is quicker than a shift and a conversion.
fn as_floats(words: vec4<u32>, places: vec4<u32>) -> vec4<f32> {
    let powers = (vec4(150u) - places) << vec4(23u);
    // An instruction takes one constant. So that one can both mask and merge, the other must not be known.
    let merged = (words & (vec4({{ 15 if code_bits == 4 else 255 }}u) << places)) | (powers + vec4(zero_bits()));
    return bitcast<vec4<f32>>(merged) - bitcast<vec4<f32>>(powers);
}

fn quad_of_codes(word: u32, first_place: u32) -> vec4<f32> {
    return as_floats(vec4(word, word, word >> 16u, word >> 16u), vec4(0u, 8u, 0u, 8u) + first_place);
}

// Dequantises with a single rounding, as GGML does. The products are exact, so no compiler can change a bit.
fn decode(stored: StoredChunk) -> Chunk {
    let both = factors(stored);
{% if code_bits == 4 %}
    let codes = Chunk(quad_of_codes(stored.low, 0u), quad_of_codes(stored.low, 4u));
{% else %}
    let codes = Chunk(quad_of_codes(codes_of(stored).x, 0u), quad_of_codes(codes_of(stored).y, 0u));
{% endif %}
    return Chunk(fma(codes.low, vec4(both.x), vec4(-both.y)), fma(codes.high, vec4(both.x), vec4(-both.y)));
}
