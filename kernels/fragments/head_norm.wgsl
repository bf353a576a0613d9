// RMSNorm of one head, computed by a workgroup.
{% include "fragments/workgroup_sum.wgsl" %}

const HEAD_DIM = {{ head_dim }}u;

{{ binding() }} var<storage, read> x: array<f32>;

fn inverse_head_rms(thread: u32, start: u32) -> f32 {
    var squares = 0.0;
    for (var element = thread; element < HEAD_DIM; element += {{ threads }}u) {
        squares = fma(x[start + element], x[start + element], squares);
    }
    return inverseSqrt(fma(workgroup_sum(thread, squares), 1.0 / f32(HEAD_DIM), f32({{ eps }})));
}
