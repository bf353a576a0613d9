// Quantises the input of an int8 matmul, where no norm does. A thread takes one block.
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/int8_output.wgsl" %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let item = group_index(workgroup) * {{ threads }}u + thread;
    let row = item / BLOCKS;
    let block = item % BLOCKS;
    if row < row_count() * {{ x_depth }}u {
        store_block(row, block{% for chunk in range(4) %}, load_x(row, chunk_of(block, {{ chunk }}u)){% endfor %});
    }
}
