// The tanh approximation, since (1 + tanh(z)) / 2 is sigmoid(2 z).
const GELU_LINEAR = f32({{ arithmetic.GELU_LINEAR }});
const GELU_CUBIC = f32({{ arithmetic.GELU_CUBIC }});

fn activate(x: f32) -> f32 {
    let held = clamp(x, -15.0, 15.0);
    return times_sigmoid(x, times(held, pinned(mad(times(held, held), GELU_CUBIC, GELU_LINEAR))));
}

fn activation_and_slope(x: f32) -> vec2<f32> {
    let held = clamp(x, -15.0, 15.0);
    let cubic = times(times(held, held), GELU_CUBIC);
    return times_sigmoid_and_slope(x, times(held, plus(cubic, GELU_LINEAR)), plus(times(cubic, 3.0), GELU_LINEAR));
}
