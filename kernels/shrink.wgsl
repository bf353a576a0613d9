// LoRA's down-projection, A x. A workgroup takes one token and four rows of its adapter's A, and a thread one lane.
{% set threads = arithmetic.lanes(columns) %}
{% set updates_access = "read_write" %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/lanes.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/updates.wgsl" %}
{% if has_norm %}
{% include "fragments/vectors.wgsl" %}
{% include "fragments/fused_norm.wgsl" %}
{% endif %}

{% with name = "partials", count = threads, sums = 4 %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) % batch.token_count;
    let quad = group_index(workgroup) / batch.token_count;
    let entry = entry_of(token);
    // WGSL cannot tell that all threads agree on this, so it must not guard the barriers.
    let has_rows = quad < PROJECTIONS * entry.rank;
{% if has_norm %}
    let scale = norm_scale(thread, token);
{% endif %}
    var sums = vec4(zero());
    if has_rows {
        // No branch stands between the chunks, so all their reads can be on their way at once.
{% for first in range(0, (columns + 7) // 8, threads) %}
        {
            let chunk = {{ first }}u + thread;
            let values = {{ "normed(load_x_or_zeros(token, chunk), scale, chunk)" if has_norm else "load_x_or_zeros(token, chunk)" }};
{% for row in range(4) %}
            let a_{{ row }} = entry.a_start + 2u * ((4u * quad + {{ row }}u) * CHUNKS + min(chunk, CHUNKS - 1u));
            sums[{{ row }}] = add_chunk_dot(sums[{{ row }}], Chunk(update_quad(a_{{ row }}), update_quad(a_{{ row }} + 1u)), values);
{% endfor %}
        }
{% endfor %}
    }
{% for row in range(4) %}
    keep_partials(thread, {{ row }}u, sums[{{ row }}]);
{% endfor %}
    workgroupBarrier();
    if has_rows && thread == 0u {
        sums = vec4({% for row in range(4) %}add_partials(zero(), {{ row }}u), {% endfor %});
        updates[entry.low_start + token * entry.low_stride + quad] = bitcast<vec4<u32>>(sums);
    }
}
