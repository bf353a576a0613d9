// Copies a probe's elements to the readback. A workgroup takes one token; `place` goes on to list the elements.
{% set threads = 128 %}
{% include "fragments/observed.wgsl" %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() {
        return;
    }
    for (var column = thread; column < {{ count }}u; column += {{ threads }}u) {
        write_readback(token_of(row), column, x[row * {{ depth * x_stride }}u + place[1u + column]]);
    }
}
