{% include "fragments/workgroup_sum.wgsl" %}

fn sum_terms(thread: u32, own: vec4<f32>) -> vec4<f32> {
    var sums = vec4(0.0);
    for (var lane = 0u; lane < 4u; lane++) {
        sums[lane] = workgroup_sum(thread, own[lane]);
    }
    return all_pinned(sums);
}
