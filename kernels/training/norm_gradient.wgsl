// The gradient at the input of RMSNorm or LayerNorm. A workgroup takes one row.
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

fn centred(values: Chunk, mean: f32, chunk: u32) -> Chunk {
    return {{ "without_padding(added(values, Chunk(vec4(-mean), vec4(-mean))), chunk)" if is_layer_norm else "values" }};
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() * {{ token_rows }}u {
        return;
    }
{% if is_layer_norm %}
    if thread < LANES {
        let ones = Chunk(pinned4(vec4(1.0)), pinned4(vec4(1.0)));
        var x_sum = zero();
        var gained_sum = zero();
        for (var chunk = thread; chunk < CHUNKS; chunk += LANES) {
            x_sum = add_chunk_dot(x_sum, load_x(row, chunk), ones);
            gained_sum = add_chunk_dot(gained_sum, gained(row, chunk), ones);
        }
        keep_partials(thread, 0u, x_sum);
        keep_partials(thread, 1u, gained_sum);
    }
    workgroupBarrier();
    let x_mean = times(pinned(add_partials(zero(), 0u)), f32({{ 1 / columns }}));
    let gained_mean = times(pinned(add_partials(zero(), 1u)), f32({{ 1 / columns }}));
    workgroupBarrier();
{% else %}
    let x_mean = 0.0;
    let gained_mean = 0.0;
{% endif %}
    if thread < LANES {
        var squares = zero();
        var along = zero();
        for (var chunk = thread; chunk < CHUNKS; chunk += LANES) {
            let values = centred(load_x(row, chunk), x_mean, chunk);
            squares = add_chunk_dot(squares, values, values);
            along = add_chunk_dot(along, values, centred(gained(row, chunk), gained_mean, chunk));
        }
        keep_partials(thread, 0u, squares);
        keep_partials(thread, 1u, along);
    }
    workgroupBarrier();
    let scale = inverse_rms(pinned(add_partials(zero(), 0u)));
    let pull = times(times(times(pinned(add_partials(zero(), 1u)), f32({{ 1 / columns }})), scale), scale);
    for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        let pulled = scaled(centred(load_x(row, chunk), x_mean, chunk), -pull);
        out[row * CHUNKS + chunk] = scaled(added(centred(gained(row, chunk), gained_mean, chunk), pulled), scale);
    }
}
