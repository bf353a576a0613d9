fn activate(x: f32) -> f32 {
    return times_sigmoid(x, x);
}

fn activation_slope(x: f32) -> f32 {
    return times_sigmoid_slope(x, x, 1.0);
}
