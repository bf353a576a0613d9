// The tanh approximation, since (1 + tanh(z)) / 2 is sigmoid(2 z).
const GELU_LINEAR = 1.5957691216;
const GELU_CUBIC = 0.0713548163;

fn activate(x: f32) -> f32 {
    let held = clamp(x, -15.0, 15.0);
    return times_sigmoid(x, held * fma(held * held, GELU_CUBIC, GELU_LINEAR));
}

fn activation_slope(x: f32) -> f32 {
    let held = clamp(x, -15.0, 15.0);
    let cubic = held * held * GELU_CUBIC;
    return times_sigmoid_slope(x, held * (GELU_LINEAR + cubic), fma(3.0, cubic, GELU_LINEAR));
}
