{{ binding() }} var<storage, read> residual: array<vec2<f32>>;
{{ binding() }} var<storage, read_write> out: array<vec2<f32>>;

fn epilogue(token: u32, pair: u32, values: vec2<f32>) {
    let index = token * (OUT_STRIDE / 2u) + pair;
    out[index] = residual[index] + values;
}
