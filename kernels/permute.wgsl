// Puts the columns of x in another order. A workgroup takes a stretch of one row.
{% include "fragments/common.wgsl" %}

{{ binding() }} var<storage, read> x: array<f32>;
{{ binding() }} var<storage, read> order: array<u32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

const STRETCHES = {{ (columns + threads - 1) // threads }}u;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup) / STRETCHES;
    let column = group_index(workgroup) % STRETCHES * {{ threads }}u + thread;
    if row < row_count() && column < {{ columns }}u {
        out[row * {{ out_stride }}u + column] = x[row * {{ x_stride }}u + order[column]];
    }
}
