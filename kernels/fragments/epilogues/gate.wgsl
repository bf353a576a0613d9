{% include "fragments/activations/" ~ function.name ~ ".wgsl" %}

{% set element = "bf16" if out_is_bf16 is defined else "f32" %}
{{ binding() }} var<storage, read_write> out: array<{{ element }}>;

fn epilogue(row: u32, pair: u32, gate_and_up: vec2<f32>) {
    let up = {{ "gated(gate_and_up.y)" if function.name == "clamped_swiglu" else "gate_and_up.y" }};
    out[row * {{ out_stride }}u + pair] = {{ element }}(times(activate(gate_and_up.x), up));
}
