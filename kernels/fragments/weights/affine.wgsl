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

// Masked where it lies in its word, a code is a subnormal f16: itself times 2^-24, or 2^-20 in a high nibble.
// Converting that is quicker than any integer conversion.
fn small_codes(word: u32, mask: u32) -> vec4<f32> {
    let even = unpack2x16float(word & mask);
    let odd = unpack2x16float((word >> 8u) & mask);
    return vec4(even.x, odd.x, even.y, odd.y);
}

// Dequantises with a single rounding, as GGML does. The products are exact, so no compiler can change a bit.
fn decode(stored: StoredChunk) -> Chunk {
    let both = factors(stored);
    let scale = vec4(both.x * 0x1p24f);
    let offset = vec4(-both.y);
{% if code_bits == 4 %}
    return Chunk(
        fma(small_codes(stored.low, 0x000f000fu), scale, offset),
        fma(small_codes(stored.low, 0x00f000f0u), vec4(both.x * 0x1p20f), offset),
    );
{% else %}
    let codes = codes_of(stored);
    return Chunk(fma(small_codes(codes.x, 0x00ff00ffu), scale, offset), fma(small_codes(codes.y, 0x00ff00ffu), scale, offset));
{% endif %}
}
