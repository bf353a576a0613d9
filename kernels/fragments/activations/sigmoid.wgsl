fn activate(x: f32) -> f32 {
    return times_sigmoid(1.0, x);
}
