fn activate(x: f32) -> f32 {
    let scaled = x * f32({{ function.scale }});
    return {{ "soft_cap(scaled, f32(%r))" % function.cap if function.cap else "scaled" }};
}
