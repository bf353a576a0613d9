alias CachedPair = vec2<f32>;
alias CachedQuad = vec4<f32>;

fn to_cached(pair: vec2<f32>) -> CachedPair {
    return pair;
}

fn from_cached(quad: CachedQuad) -> vec4<f32> {
    return quad;
}
