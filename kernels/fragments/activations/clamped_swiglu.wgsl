const LIMIT = f32({{ function.limit }});

// Unlike `min` and `clamp`, `select` is sure to let a NaN through.
fn activate(x: f32) -> f32 {
    let held = select(x, LIMIT, x > LIMIT);
    return times_sigmoid(held, held * f32({{ function.alpha }}));
}

fn gated(up: f32) -> f32 {
    return select(up, LIMIT * sign(up), abs(up) > LIMIT) + 1.0;
}
