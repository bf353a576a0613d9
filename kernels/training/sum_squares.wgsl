// The square of the scaled gradient's norm, in parts that the host adds up. A thread takes one part.
{% include "fragments/common.wgsl" %}

const PARTS = {{ parts }}u;

// It begins with the gradient's scale.
{{ binding() }} var<storage, read> adam: array<f32>;
{{ binding() }} var<storage, read> gradients: array<f32>;
{{ binding() }} var<storage, read_write> partial_squares: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let part = group_index(workgroup) * {{ threads }}u + thread;
    if part >= PARTS {
        return;
    }
    var sum = zero();
    for (var at = part; at < {{ count }}u; at += PARTS) {
        let gradient = times(gradients[at], adam[0]);
        sum = plus(sum, times(gradient, gradient));
    }
    partial_squares[part] = sum;
}
