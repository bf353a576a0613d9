// The RMSNorm of a matmul's input, computed by each workgroup that reads it.
{% include "fragments/norm.wgsl" %}
{% set lanes = arithmetic.lanes(columns) %}
{% set chunks = (columns + 7) // 8 %}

{% with name = "squares", count = lanes, sums = 1 %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

{# A long chain on every thread holds up other workgroups. A short one costs less than a barrier. #}
{% set is_long = lanes > 64 %}
{% if is_long %}
var<workgroup> found_scale: array<f32, 1>;

{% endif %}
// Every thread must call this, with the same row of x.
fn norm_scale(thread: u32, row: u32) -> f32 {
    for (var lane = thread; lane < LANES; lane += {{ threads }}u) {
        var sum = zero();
{% for chunk in range(0, chunks, lanes) %}
        let x_{{ chunk }} = {{ "load_x" if chunk + lanes <= chunks else "load_x_or_zeros" }}(row, {{ chunk }}u + lane);
        sum = add_chunk_dot(sum, x_{{ chunk }}, x_{{ chunk }});
{% endfor %}
        keep_squares(lane, 0u, sum);
    }
    workgroupBarrier();
{% if is_long %}
    if thread == 0u {
        found_scale[0] = inverse_rms(add_squares(zero(), 0u));
    }
    workgroupBarrier();
    return found_scale[0];
{% else %}
    return inverse_rms(add_squares(zero(), 0u));
{% endif %}
}

// This is in the inner loop, and GPUs keep the order of its two products without pins.
fn normed(values: Chunk, scale: f32, chunk: u32) -> Chunk {
    let gains = vectors.gain[min(chunk, CHUNKS - 1u)];
{% if batch.fma == "software" %}
    return with_gain(scaled(values, scale), gains);
{% else %}
    return Chunk(values.low * scale * gains.low, values.high * scale * gains.high);
{% endif %}
}
