// The ops of training in which an element depends on one or two others. A workgroup takes one row.
{% include "fragments/common.wgsl" %}
{% if function is defined %}
{% include "fragments/activations/" ~ function.name ~ ".wgsl" %}
{% endif %}

{% for name in inputs %}
{{ binding() }} var<storage, read> {{ name }}: array<f32>;
{% endfor %}
{{ binding() }} var<storage, read_write> out: array<f32>;

const WIDTH = {{ width }}u;

fn compute(row: u32, column: u32) {
    let at = row * {{ out_stride }}u + column;
{% if kind == "Zeros" %}
    out[at] = 0.0;
{% elif kind == "Add" %}
    out[at] = residual[at] + x[at];
{% elif kind == "Scatter" %}
    out[batch.outputs[row] * {{ out_stride }}u + column] = dy[at];
{% elif kind == "Activate" %}
    out[at] = activate(x[at]);
{% elif kind == "SoftCapGradient" %}
    out[at] = dy[at] * f32({{ function.scale }}){{ " * soft_cap_slope(y[at], f32(%r))" % function.cap if function.cap }};
{% elif kind == "Gate" %}
    let gate = row * {{ x_stride }}u + column;
    out[at] = activate(x[gate]) * x[gate + WIDTH];
{% elif kind == "GateGradient" %}
    let slope = dy[row * {{ dy_stride }}u + column];
    out[at] = slope * x[at + WIDTH] * activation_slope(x[at]);
    out[at + WIDTH] = slope * activate(x[at]);
{% endif %}
}

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() {
        return;
    }
    for (var column = thread; column < WIDTH; column += 256u) {
        compute(row, column);
    }
}
