fn activate(x: f32) -> f32 {
    return times_sigmoid(x, x);
}

fn activation_and_slope(x: f32) -> vec2<f32> {
    return times_sigmoid_and_slope(x, x, 1.0);
}
