// The ops in which an element depends on one or two others, where no matmul has taken them in.
// A workgroup takes a stretch of one row.
{% include "fragments/common.wgsl" %}
{% if function is defined %}
{% include "fragments/activations/" ~ function.name ~ ".wgsl" %}
{% endif %}

{% for name in inputs %}
{{ binding() }} var<storage, read> {{ name }}: array<f32>;
{% endfor %}
{{ binding() }} var<storage, read_write> out: array<f32>;

const WIDTH = {{ width }}u;
const STRETCH = {{ stretch }}u;
const STRETCHES = (WIDTH + STRETCH - 1u) / STRETCH;

fn compute(row: u32, column: u32) {
    let at = row * {{ out_stride }}u + column;
{% if kind == "Add" %}
    out[at] = plus(residual[at], times(x[at], f32({{ scale }})));
{% elif kind == "Multiply" %}
    out[at] = times(x[at], factors[{{ "row * %du" % factors_stride if is_one_factor else "at" }}]);
{% elif kind == "Activate" %}
    out[at] = activate(x[at]);
{% elif kind == "Gate" %}
    let gate = row * {{ x_stride }}u + column;
    out[at] = times(activate(x[gate]), {{ "gated" if function.name == "clamped_swiglu" }}(x[gate + WIDTH]));
{% elif kind == "Zeros" %}
    out[at] = 0.0;
{% elif kind == "Scatter" %}
    out[batch.outputs[row] * {{ out_stride }}u + column] = dy[at];
{% elif kind == "SoftCapGradient" %}
    let scaled = times(dy[at], f32({{ function.scale }}));
    out[at] = {{ "times(scaled, soft_cap_slope(y[at], f32(%r)))" % (1 / function.cap) if function.cap else "scaled" }};
{% elif kind == "ActivationGradient" %}
    out[at] = times(dy[at], activation_and_slope(x[at]).y);
{% elif kind == "GateGradient" %}
    let slope = dy[row * {{ dy_stride }}u + column];
    let both = activation_and_slope(x[at]);
    out[at] = times(times(slope, x[at + WIDTH]), both.y);
    out[at + WIDTH] = times(slope, both.x);
{% endif %}
}

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup) / STRETCHES;
    let first = group_index(workgroup) % STRETCHES * STRETCH;
    if row >= row_count() * {{ depth }}u {
        return;
    }
    for (var column = first + thread; column < min(first + STRETCH, WIDTH); column += 256u) {
        compute(row, column);
    }
}
