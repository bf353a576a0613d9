// Attention for generated tokens, second pass. A workgroup joins the splits of one token and head.
// Part i of its threads takes splits i, i + PARTS, ...
{% include "fragments/common.wgsl" %}
{% include "fragments/math.wgsl" %}
{% include "fragments/heads.wgsl" %}
{% include "fragments/splits.wgsl" %}
{% include "fragments/attention_output.wgsl" %}
{% set quads = head_dim // 4 %}
{% set parts = [[256 // quads, 8] | min, 1] | max %}

const PARTS = {{ parts }}u;

{{ binding() }} var<storage, read> splits: array<vec4<f32>>;

// Both sums are relative to exp(peak).
struct Softmax {
    value: vec4<f32>,
    weight: f32,
    peak: f32,
}

var<workgroup> part_values: array<vec4<f32>, {{ parts * quads }}>;
var<workgroup> part_weights: array<f32, {{ parts }}>;
var<workgroup> part_peaks: array<f32, {{ parts }}>;

fn join(a: Softmax, b: Softmax) -> Softmax {
    let peak = max(a.peak, b.peak);
    let shrink = exp(max(vec2(a.peak, b.peak) - peak, vec2(-200.0)));
    return Softmax(fma(a.value, shrink.xxxx, b.value * shrink.y), fma(a.weight, shrink.x, b.weight * shrink.y), peak);
}

@compute @workgroup_size({{ parts * quads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) / HEADS;
    let head = group_index(workgroup) % HEADS;
    if token >= batch.token_count {
        return;
    }
    let part = thread / QUADS;
    let quad = thread % QUADS;
    let last_split = batch.tokens[token].position / SPLIT_KEYS - first_split(batch.tokens[token].position);

    var joined = Softmax(vec4(0.0), 0.0, LOWEST);
    for (var split = part; split <= last_split; split += PARTS) {
        let start = split_start(token, head, split);
        let summary = splits[start + QUADS];
        joined = join(joined, Softmax(splits[start + quad], summary.y, summary.x));
    }
    part_values[thread] = joined.value;
    if quad == 0u {
        part_weights[part] = joined.weight;
        part_peaks[part] = joined.peak;
    }
    workgroupBarrier();

    if part == 0u {
        for (var other = 1u; other < min(PARTS, last_split + 1u); other++) {
            joined = join(joined, Softmax(part_values[other * QUADS + quad], part_weights[other], part_peaks[other]));
        }
        finish_quad(token, head, quad, joined.value, joined.weight, joined.peak);
    }
}
