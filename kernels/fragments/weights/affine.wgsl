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

const BYTES = vec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u);
const BYTE_VALUES = vec4(1.0, 0x1p8f, 0x1p16f, 0x1p24f);
// Codes are converted where they stand in their word, which spares the shifts. This is what a 1 is worth there.
const PLACE_VALUES = Chunk(BYTE_VALUES, BYTE_VALUES{{ " * 16.0" if code_bits == 4 }});
const INVERSE_PLACE_VALUES = Chunk(1.0 / PLACE_VALUES.low, 1.0 / PLACE_VALUES.high);

fn codes_in_place(stored: StoredChunk) -> Chunk {
{% if code_bits == 4 %}
    let words = vec4(stored.low) & BYTES;
    return Chunk(vec4<f32>(words & vec4(0x0f0f0f0fu)), vec4<f32>(words & vec4(0xf0f0f0f0u)));
{% else %}
    let codes = codes_of(stored);
    return Chunk(vec4<f32>(vec4(codes.x) & BYTES), vec4<f32>(vec4(codes.y) & BYTES));
{% endif %}
}

// Dequantises with a single rounding, as GGML does. The products are exact, so no compiler can change a bit.
fn decode(stored: StoredChunk) -> Chunk {
    let both = factors(stored);
    let codes = codes_in_place(stored);
    let scales = Chunk(INVERSE_PLACE_VALUES.low * both.x, INVERSE_PLACE_VALUES.high * both.x);
    return Chunk(fma(codes.low, scales.low, vec4(-both.y)), fma(codes.high, scales.high, vec4(-both.y)));
}
