// The gradient at RMSNorm's input. A workgroup takes one row.
{% set threads = 128 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/lanes.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/norm.wgsl" %}

{{ binding() }} var<storage, read> dy: array<Chunk>;
{{ binding() }} var<storage, read> gain: array<Chunk>;
{{ binding() }} var<storage, read_write> out: array<Chunk>;

{% with name = "partials", count = arithmetic.lanes(columns), sums = 2 %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

fn gained(row: u32, chunk: u32) -> Chunk {
    return with_gain(without_padding(dy[row * CHUNKS + chunk], chunk), gain[chunk]);
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() {
        return;
    }
    if thread < LANES {
        var squares = zero();
        var along = zero();
        for (var chunk = thread; chunk < CHUNKS; chunk += LANES) {
            let values = load_x(row, chunk);
            squares = add_chunk_dot(squares, values, values);
            along = add_chunk_dot(along, values, gained(row, chunk));
        }
        keep_partials(thread, 0u, squares);
        keep_partials(thread, 1u, along);
    }
    workgroupBarrier();
    let scale = inverse_rms(pinned(add_partials(zero(), 0u)));
    let pull = times(times(times(pinned(add_partials(zero(), 1u)), f32({{ 1 / columns }})), scale), scale);
    for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        out[row * CHUNKS + chunk] = scaled(added(gained(row, chunk), scaled(load_x(row, chunk), -pull)), scale);
    }
}
