// Merging the blocks of a softmax from left to right, and storing the result.
{{ binding() }} var<storage, read_write> out: array<{{ "vec2<u32>" if out_is_bf16 is defined else "vec4<f32>" }}>;
{% if has_sinks %}
{{ binding() }} var<storage, read> sinks: array<f32>;
{% endif %}
{% if has_gate %}
{{ binding() }} var<storage, read> gate: array<vec4<f32>>;
{% endif %}

// The peak and the sum of the weights, before any key. A peak is a whole number, and sums are relative to 2^peak.
fn first_peak_and_weight(head: u32) -> vec2<f32> {
{% if has_sinks %}
    let score = times(sinks[head], LOG2_E);
    return vec2(ceil(score), two_to_the(plus(score, -ceil(score))));
{% else %}
    return vec2(LOWEST, 0.0);
{% endif %}
}

// What the sums so far and those of a block are multiplied by, when they are merged.
fn shrinks(peak: f32, block_peak: f32) -> vec2<f32> {
    let joint = max(peak, block_peak);
    return vec2(power_of_two(plus(peak, -joint)), power_of_two(plus(block_peak, -joint)));
}

fn merged(sum: f32, block_sum: f32, shrink: vec2<f32>) -> f32 {
    return mad(sum, shrink.x, times(block_sum, shrink.y));
}

fn merged4(sums: vec4<f32>, block_sums: vec4<f32>, shrink: vec2<f32>) -> vec4<f32> {
    return mad4(sums, shrink.xxxx, times4(block_sums, shrink.yyyy));
}

fn finish_quad(token: u32, head: u32, quad: u32, values: vec4<f32>, weight: f32) {
    var result = times4(values, vec4(reciprocal(weight)));
{% if has_gate %}
    let gates = gate[token * {{ gate_stride // 4 }}u + {{ gate_start // 4 }}u + head * QUADS + quad];
{% for part in "xyzw" %}
    result.{{ part }} = times_sigmoid(result.{{ part }}, gates.{{ part }});
{% endfor %}
{% endif %}
    out[token * {{ out_stride // 4 }}u + {{ out_start // 4 }}u + head * QUADS + quad] = {{ "pack4xbf16(result)" if out_is_bf16 is defined else "result" }};
}
