// The norm of a head, times SiLU of its gate. A workgroup takes one head of a token.
{% set threads = 32 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/head_norm.wgsl" %}

{{ binding() }} var<storage, read> gain: array<f32>;
{{ binding() }} var<storage, read> gate: array<f32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) / {{ heads }}u;
    let first_column = group_index(workgroup) % {{ heads }}u * HEAD_DIM;
    if token >= batch.token_count {
        return;
    }
    let start = token * {{ x_stride }}u + first_column;
    let scale = inverse_head_rms(thread, start);
    for (var element = thread; element < HEAD_DIM; element += {{ threads }}u) {
        let z = gate[token * {{ gate_stride }}u + {{ gate_start }}u + first_column + element];
        out[start + element] = times(times(times(x[start + element], scale), gain[element]), times_sigmoid(z, z));
    }
}
