// Copies a probe's elements to the ledger. A workgroup takes one token; `place` goes on to list the elements.
{% set threads = 128 %}
{% include "fragments/observed.wgsl" %}

@compute @workgroup_size({{ threads }})
fn main(invocation: Invocation) {
    let row = group_index(invocation);
    if row >= row_count() {
        return;
    }
    for (var column = invocation.thread; column < {{ count }}u; column += {{ threads }}u) {
        note(token_of(row), column, x[row * {{ depth * x_stride }}u + place[1u + column]]);
    }
}
