// What the int8 matmuls share: reading x, and a block's term. A result is one chain of terms times x's scales.
{% include "fragments/int8_layout.wgsl" %}

{{ binding() }} var<storage, read> x: array<vec4<u32>>;

// Sixteen codes. Past the end of the row, those of its last block.
fn x_codes(row: u32, half: u32) -> vec4<u32> {
    return x[2u * row * ROW_BLOCKS + min(half, 2u * BLOCKS - 1u)];
}

// A block's scale and the sum of its codes. Past the end of the row they are zero, so that the block adds nothing.
fn x_factors(row: u32, block: u32) -> vec2<f32> {
    let place = row * ROW_BLOCKS + min(block, BLOCKS - 1u);
    let both = bitcast<vec4<f32>>(x[2u * ALL_BLOCKS + place / 2u]);
    return select(vec2(0.0), select(both.xy, both.zw, place % 2u == 1u), block < BLOCKS);
}

// The factor of a block's first part, from a chunk of its first half; or of its second part, from one of the second.
fn part_factor(stored: StoredChunk, is_second: bool) -> f32 {
    return {{ "select(factors(stored).x, -factors(stored).y, is_second)" if layouts[format].has_minimum else "factors(stored).x" }};
}

fn add_dot16(sum: i32, a: vec4<u32>, b: vec4<u32>) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

// A block of a row of weights, or of x. A weight's `factors` are those of its two parts.
struct Block {
    early: vec4<u32>,
    late: vec4<u32>,
    factors: vec2<f32>,
}

fn term(row: Block, token: Block) -> f32 {
    let early = add_dot16(0, row.early, token.early);
{% if layouts[format].has_halves %}
    return mad(f32(add_dot16(0, row.late, token.late)), row.factors.y, mad(f32(early), row.factors.x, zero()));
{% else %}
    let first = mad(f32(add_dot16(early, row.late, token.late)), row.factors.x, zero());
    return {{ "mad(token.factors.y, row.factors.y, first)" if layouts[format].has_minimum else "first" }};
{% endif %}
}
