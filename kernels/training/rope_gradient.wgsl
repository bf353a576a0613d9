// The gradient through RoPE and any head norms. In dy, each pair's elements are adjacent. A workgroup takes one head.
{% set threads = 32 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/whole_heads.wgsl" %}

{{ binding() }} var<storage, read> dy: array<vec2<f32>>;
{% if rope_pairs %}
{{ binding() }} var<storage, read> rope_table: array<vec2<f32>>;
{% endif %}
{{ binding() }} var<storage, read_write> out: array<f32>;

var<workgroup> unrotated: array<f32, {{ head_dim }}>;
{% if eps is not none %}
{% set lanes = arithmetic.lanes(head_dim) %}
{% with name = "partials", count = lanes, sums = 1 %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

fn gained(head: u32, element: u32) -> f32 {
    return times(unrotated[element], gain_of(head, element));
}
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) / ALL_HEADS;
    let head = group_index(workgroup) % ALL_HEADS;
    if token >= batch.token_count {
        return;
    }
    for (var pair = thread; pair < HEAD_DIM / 2u; pair += {{ threads }}u) {
        var values = dy[token * {{ dy_stride // 2 }}u + head * (HEAD_DIM / 2u) + pair];
{% if rope_pairs %}
        if head < ROTATED_HEADS && pair < {{ rope_pairs }}u {
            let cos_sin = rope_table[batch.tokens[token].position * {{ rope_pairs }}u + pair];
            let terms = times4(values.xyyx, cos_sin.xyxy);
            values = vec2(plus(terms.x, terms.y), plus(terms.z, -terms.w));
        }
{% endif %}
        let elements = elements_of(head, pair);
        unrotated[elements.x] = values.x;
        unrotated[elements.y] = values.y;
    }
    workgroupBarrier();
    let start = token * {{ x_stride }}u + head * HEAD_DIM;
{% if eps is not none %}
    for (var lane = thread; lane < {{ lanes }}u; lane += {{ threads }}u) {
        var along = zero();
        for (var first = lane * {{ arithmetic.CHUNK }}u; first < HEAD_DIM; first += {{ lanes * arithmetic.CHUNK }}u) {
            for (var element = first; element < min(first + {{ arithmetic.CHUNK }}u, HEAD_DIM); element++) {
                along = mad(x[start + element], gained(head, element), along);
            }
        }
        keep_partials(lane, 0u, along);
    }
    // Its barrier serves these lanes too.
    let scale = inverse_head_rms(thread, start);
    let pull = times(times(times(pinned(add_partials(zero(), 0u)), f32({{ 1 / head_dim }})), scale), scale);
{% endif %}
    for (var element = thread; element < HEAD_DIM; element += {{ threads }}u) {
        var result = unrotated[element];
{% if eps is not none %}
        if head < ROTATED_HEADS {
            result = times(plus(gained(head, element), -times(x[start + element], pull)), scale);
        }
{% endif %}
        out[start + element] = result;
    }
}
