// The gradient at RMSNorm's input. A workgroup takes one row.
{% set threads = 128 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/norm.wgsl" %}
{% include "fragments/workgroup_sum.wgsl" %}

{{ binding() }} var<storage, read> dy: array<Chunk>;
{{ binding() }} var<storage, read> gain: array<Chunk>;
{{ binding() }} var<storage, read_write> out: array<Chunk>;

fn gained(row: u32, chunk: u32) -> Chunk {
    return with_gain(without_padding(dy[row * CHUNKS + chunk], chunk), gain[chunk]);
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() {
        return;
    }
    var squares = 0.0;
    var along = 0.0;
    for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        let values = load_x(row, chunk);
        squares = add_chunk_dot(squares, values, values);
        along = add_chunk_dot(along, values, gained(row, chunk));
    }
    let scale = inverse_rms(workgroup_sum(thread, squares));
    let pull = workgroup_sum(thread, along) / f32(COLUMNS) * scale * scale;
    for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        out[row * CHUNKS + chunk] = scaled(added(gained(row, chunk), scaled(load_x(row, chunk), -pull)), scale);
    }
}
