// LoRA's down-projection, A x. A workgroup takes one token and four rows of its adapter's A.
// Where the matmul has a fused norm, only the gains are applied here: the matmul scales the whole sum.
{% set threads = 256 %}
{% set updates_access = "read_write" %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/updates.wgsl" %}
{% if has_norm %}
{% include "fragments/vectors.wgsl" %}
{% endif %}

var<workgroup> terms: array<vec4<f32>, {{ threads }}>;

fn sum_of_sixteen(first: u32, stride: u32) -> vec4<f32> {
    return terms[first]{% for index in range(1, 16) %} + terms[first + {{ index }}u * stride]{% endfor %};
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) % batch.token_count;
    let quad = group_index(workgroup) / batch.token_count;
    let entry = entry_of(token);
    // WGSL cannot tell that all threads agree on this, so it must not guard the barriers.
    let has_rows = quad < PROJECTIONS * entry.rank;
    var sums = vec4(0.0);
    if has_rows {
        // No branch stands between the rounds, so all their reads can be on their way at once.
{% for round in range((columns + 8 * threads - 1) // (8 * threads)) %}
        {
            let chunk = min({{ round * threads }}u + thread, CHUNKS - 1u);
            let values = {{ "with_gain(load_x(token, chunk), vectors.gain[chunk])" if has_norm else "load_x(token, chunk)" }};
{% for row in range(4) %}
            let a_{{ row }} = entry.a_start + 2u * ((4u * quad + {{ row }}u) * CHUNKS + chunk);
            let sum_{{ row }} = add_chunk_dot(sums[{{ row }}], Chunk(update_quad(a_{{ row }}), update_quad(a_{{ row }} + 1u)), values);
{% endfor %}
            sums = select(sums, vec4(sum_0, sum_1, sum_2, sum_3), {{ round * threads }}u + thread < CHUNKS);
        }
{% endfor %}
    }
    terms[thread] = sums;
    workgroupBarrier();
    if thread < 16u {
        terms[thread] = sum_of_sixteen(thread, 16u);
    }
    workgroupBarrier();
    if has_rows && thread == 0u {
        updates[entry.low_start + token * entry.low_stride + quad] = bitcast<vec4<u32>>(sum_of_sixteen(0u, 1u));
    }
}
