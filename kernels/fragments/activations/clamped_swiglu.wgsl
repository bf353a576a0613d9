const LIMIT = f32({{ function.limit }});

fn activate(x: f32) -> f32 {
    let held = at_most(x, LIMIT);
    return times_sigmoid(held, times(held, f32({{ function.alpha }})));
}

fn gated(up: f32) -> f32 {
    return plus(at_most(at_least(up, -LIMIT), LIMIT), 1.0);
}
