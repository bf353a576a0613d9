// The tanh approximation, since (1 + tanh(z)) / 2 is sigmoid(2 z).
fn activate(x: f32) -> f32 {
    let held = clamp(x, -15.0, 15.0);
    return times_sigmoid(x, held * fma(held * held, 0.0713548163, 1.5957691216));
}
