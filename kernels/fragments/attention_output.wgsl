{{ binding() }} var<storage, read_write> out: array<vec4<f32>>;
{% if has_sinks %}
{{ binding() }} var<storage, read> sinks: array<f32>;
{% endif %}
{% if has_gate %}
{{ binding() }} var<storage, read> gate: array<vec4<f32>>;
{% endif %}

// The sums of the weighted values and of the weights are both relative to exp(peak).
fn finish_quad(token: u32, head: u32, quad: u32, values: vec4<f32>, weight: f32, peak: f32) {
    var result = values / {{ "(weight + exp(min(sinks[head] - peak, 80.0)))" if has_sinks else "weight" }};
{% if has_gate %}
    let gates = gate[token * {{ gate_stride // 4 }}u + {{ gate_start // 4 }}u + head * QUADS + quad];
{% for part in "xyzw" %}
    result.{{ part }} = times_sigmoid(result.{{ part }}, gates.{{ part }});
{% endfor %}
{% endif %}
    out[token * {{ out_stride // 4 }}u + head * QUADS + quad] = result;
}
