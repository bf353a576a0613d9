{% include "fragments/activations/" ~ function.name ~ ".wgsl" %}

{{ binding() }} var<storage, read_write> out: array<f32>;

fn epilogue(row: u32, pair: u32, gate_and_up: vec2<f32>) {
    let up = {{ "gated(gate_and_up.y)" if function.name == "clamped_swiglu" else "gate_and_up.y" }};
    out[row * {{ out_stride }}u + pair] = times(activate(gate_and_up.x), up);
}
