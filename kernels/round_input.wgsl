// Rounds the input of a matmul for the arithmetic, where the op that made it has not. A thread takes one chunk.
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/output.wgsl" %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let item = group_index(workgroup) * {{ threads }}u + thread;
    if item / CHUNKS < row_count() * {{ x_depth }}u {
        store(item / CHUNKS, item % CHUNKS, load_x(item / CHUNKS, item % CHUNKS));
    }
}
