{% include "fragments/common.wgsl" %}
{% include "fragments/readback.wgsl" %}

{{ binding() }} var<storage, read> x: array<f32>;

fn token_of(row: u32) -> u32 {
    return {{ "row" if axis == "tokens" else "batch.outputs[row]" }};
}
