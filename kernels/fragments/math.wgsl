// All of these stay finite for finite arguments, and let a NaN in `x` through.
fn times_sigmoid(x: f32, z: f32) -> f32 {
    return x / (1.0 + exp(min(-z, 80.0)));
}

// cap * tanh(x / cap). A driver's own tanh may be rough, or NaN for large arguments.
fn soft_cap(x: f32, cap: f32) -> f32 {
    let fall = exp(abs(x) * (-2.0 / cap));
    return select(cap, -cap, x < 0.0) * ((1.0 - fall) / (1.0 + fall));
}

// The derivative of soft_cap, given its output.
fn soft_cap_slope(capped: f32, cap: f32) -> f32 {
    return 1.0 - (capped / cap) * (capped / cap);
}

// The derivative of x * sigmoid(z).
fn times_sigmoid_slope(x: f32, z: f32, z_slope: f32) -> f32 {
    let sigmoid = times_sigmoid(1.0, z);
    return sigmoid * fma(x * z_slope, 1.0 - sigmoid, 1.0);
}
