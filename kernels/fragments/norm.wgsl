{{ binding() }} var<storage, read> gain: array<Chunk>;

fn with_gain(values: Chunk, gains: Chunk) -> Chunk {
    return Chunk(values.low * gains.low, values.high * gains.high);
}

fn inverse_rms(squares: f32) -> f32 {
    return inverseSqrt(fma(squares, 1.0 / f32(COLUMNS), f32({{ eps }})));
}
