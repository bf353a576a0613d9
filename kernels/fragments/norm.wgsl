fn inverse_rms(squares: f32) -> f32 {
    return inverseSqrt(fma(squares, 1.0 / f32(COLUMNS), f32({{ eps }})));
}
