fn inverse_rms(squares: f32) -> f32 {
    return inverse_root(pinned(mad(squares, f32({{ 1 / columns }}), f32({{ eps }}))));
}
