alias CachedPair = u32;
alias CachedQuad = vec2<u32>;

// Drivers may truncate, and may turn an overflow into the largest finite value. So the rounding, to nearest
// even, is done here, and an overflow is stored as NaN, which ends the run when it reaches the logits.
fn to_cached(pair: vec2<f32>) -> CachedPair {
    let bits = bitcast<vec2<u32>>(pair);
    let rounded = (bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(0xffffe000u);
    let subnormal = round(pair * 0x1p24f) * 0x1p-24f;
    let nearest = select(bitcast<vec2<f32>>(rounded), subnormal, abs(pair) < vec2(0x1p-14f));
    let overflows = any((bits & vec2(0x7fffffffu)) >= vec2(0x477ff000u));
    return select(pack2x16float(nearest), 0x7e007e00u, overflows);
}

fn from_cached(quad: CachedQuad) -> vec4<f32> {
    return vec4(unpack2x16float(quad.x), unpack2x16float(quad.y));
}
