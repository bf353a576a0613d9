// The CrossEntropy of graph/training_ops.py. A workgroup takes one output.
{% include "fragments/logits.wgsl" %}
{% include "fragments/readback.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup);
    if output >= batch.output_count {
        return;
    }
    let row = output * STRIDE;
    var best = NOBODY;
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        best = better(checked(logits[row + id], id), best);
    }
    best = workgroup_best(thread, best);
    var mass = Mass();
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        mass = add_masses(mass, mass_of(plus(logits[row + id], -best.value)));
    }
    mass = workgroup_mass(thread, mass);
    let words = vec4(0u, mass.y >> 8u, ((mass.y & 0xffu) << 16u) | (mass.x >> 16u), mass.x & 0xffffu);
    let parts = vec4<f32>(words * u32(best.id < VOCABULARY));
    let inverse = reciprocal(plus(parts.y, times(parts.z, 0x1p-24f)));
    let given = batch.targets[output];
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        out[row + id] = plus(times(exponential(plus(logits[row + id], -best.value)), inverse), -f32(id == given));
    }
    if thread == 0u {
        let token = batch.outputs[output];
        write_readback(token, 0u, plus(logits[row + given], -best.value));
{% for part in "yzw" %}
        write_readback(token, {{ loop.index }}u, parts.{{ part }});
{% endfor %}
    }
}
