fn activate(x: f32) -> f32 {
    let scaled = times(x, f32({{ function.scale }}));
    return {{ "soft_cap(scaled, f32(%r), f32(%r))" % (function.cap, 2 / function.cap) if function.cap else "scaled" }};
}
