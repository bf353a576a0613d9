{{ binding() }} var<storage, read> residual: array<vec2<f32>>;
{{ binding() }} var<storage, read_write> out: array<vec2<f32>>;

fn epilogue(row: u32, pair: u32, values: vec2<f32>) {
    let index = row * {{ out_stride // 2 }}u + pair;
    out[index] = plus_pairs(residual[index], vec2(times(values.x, f32({{ added_scale }})), times(values.y, f32({{ added_scale }}))));
}
