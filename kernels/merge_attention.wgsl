// Attention for lone tokens, second pass. A workgroup merges the splits of one token and head.
{% include "fragments/common.wgsl" %}
{% include "fragments/heads.wgsl" %}
{% include "fragments/splits.wgsl" %}
{% include "fragments/attention_output.wgsl" %}
{% set quads = head_dim // 4 %}
{% set threads = [quads, 128] | max %}
{% set staged_splits = [512 // (quads + 1), 1] | max %}

const STAGED_SPLITS = {{ staged_splits }}u;

{{ binding() }} var<storage, read> splits: array<vec4<f32>>;

// All threads fetch splits, and then one for each quad merges them.
var<workgroup> staged: array<vec4<f32>, {{ staged_splits * (quads + 1) }}>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) / HEADS;
    let head = group_index(workgroup) % HEADS;
    if token >= batch.lone_count {
        return;
    }
    let split_count = batch.tokens[token].position / BLOCK_KEYS + 1u - first_split(batch.tokens[token].position);
    var peak = first_peak_and_weight(head).x;
    var weight = first_peak_and_weight(head).y;
    var values = vec4(zero());
    for (var first = 0u; first < split_count; first += STAGED_SPLITS) {
        let length = min(split_count - first, STAGED_SPLITS) * (QUADS + 1u);
        for (var index = thread; index < length; index += {{ threads }}u) {
            staged[index] = splits[split_start(token, head, first) + index];
        }
        workgroupBarrier();
        for (var start = 0u; thread < QUADS && start < length; start += QUADS + 1u) {
            let summary = staged[start + QUADS];
            let shrink = shrinks(peak, summary.x);
            values = merged4(values, staged[start + thread], shrink);
            weight = merged(weight, summary.y, shrink);
            peak = max(peak, summary.x);
        }
        workgroupBarrier();
    }
    if thread < QUADS {
        finish_quad(token, head, thread, values, weight);
    }
}
