// Adds up a slice's probabilities, relative to those of the row's best tokens.
{% include "fragments/sampling.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;
{{ binding() }} var<storage, read> adjusted: array<f32>;

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup) / SLICES;
    let slice = group_index(workgroup) % SLICES;
    if output >= batch.draw_count {
        return;
    }
    // Other workgroups are writing their masses, so only the best logits are read.
    let other = output * SLICES + min(thread, SLICES - 1u);
    let raw_best = workgroup_best(thread, slices[other].raw_best).value;
    var mass = Mass();
    for (var id = slice * SLICE_LENGTH + thread; id < slice_end(slice); id += THREADS) {
        mass = add_masses(mass, mass_of(plus(logits[output * STRIDE + id], -raw_best)));
    }
    mass = workgroup_mass(thread, mass);
    if thread == 0u {
        slices[output * SLICES + slice].raw_mass = mass;
    }

    let sampling = samplers[source_token(output).sequence];
    if sampling.top_p == 0u {
        return;
    }
    let best = workgroup_best(thread, slices[other].adjusted_best).value;
    mass = Mass();
    for (var id = slice * SLICE_LENGTH + thread; id < slice_end(slice); id += THREADS) {
        mass = add_masses(mass, mass_of(score(adjusted[output * STRIDE + id], best, sampling.inverse_temperature)));
    }
    mass = workgroup_mass(thread, mass);
    if thread == 0u {
        slices[output * SLICES + slice].adjusted_mass = mass;
    }
}
