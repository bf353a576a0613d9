// Writes to the readback whether a token's row has a NaN or an infinity. A workgroup takes one token.
{% set threads = 128 %}
{% include "fragments/observed.wgsl" %}
{% include "fragments/workgroup_sum.wgsl" %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() {
        return;
    }
    var found = 0.0;
    for (var column = thread; column < {{ columns }}u; column += {{ threads }}u) {
        found += f32(!is_finite(x[row * {{ x_stride }}u + column]));
    }
    found = workgroup_sum(thread, found);
    if thread == 0u {
        write_readback(token_of(row), 0u, min(found, 1.0));
    }
}
