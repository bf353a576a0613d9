{{ binding() }} var<storage, read_write> out: array<f32>;

fn epilogue(token: u32, pair: u32, gate_and_up: vec2<f32>) {
    // The bound keeps exp finite.
    let silu = gate_and_up.x / (1.0 + exp(min(-gate_and_up.x, 80.0)));
    out[token * OUT_STRIDE + pair] = silu * gate_and_up.y;
}
