{% include "fragments/activations/" ~ function.name ~ ".wgsl" %}

{{ binding() }} var<storage, read_write> out: array<vec2<f32>>;

fn epilogue(row: u32, pair: u32, values: vec2<f32>) {
    out[row * {{ out_stride // 2 }}u + pair] = vec2(activate(values.x), activate(values.y));
}
