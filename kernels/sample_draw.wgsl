// Gumbel-max over the tokens of a slice that every filter keeps.
{% include "fragments/sampling.wgsl" %}
{% include "fragments/thresholds.wgsl" %}
{% include "fragments/noise.wgsl" %}

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup) / SLICES;
    let slice = group_index(workgroup) % SLICES;
    if output >= batch.draw_count {
        return;
    }
    let source = source_token(output);
    let sampling = samplers[source.sequence];
    if sampling.inverse_temperature == 0.0 {
        return;
    }
    // Other workgroups are writing `drawn`, so only this one field is read.
    let best = workgroup_best(thread, slices[output * SLICES + min(thread, SLICES - 1u)].adjusted_best).value;
    let lowest_rank = max(threshold(output, thread, sampling, TOP_K), threshold(output, thread, sampling, TOP_P));

    var drawn = NOBODY;
    for (var id = slice * SLICE_LENGTH + thread; id < slice_end(slice); id += THREADS) {
        let logit = adjusted[output * STRIDE + id];
        let own_score = score(logit, best, sampling.inverse_temperature);
        if rank_of(logit) >= lowest_rank && own_score >= sampling.score_floor {
            let noise = gumbel(threefry(sampling.key_low, sampling.key_high, source.position + 1u, id));
            drawn = better(Candidate(plus(own_score, noise), id), drawn);
        }
    }
    drawn = workgroup_best(thread, drawn);
    if thread == 0u {
        slices[output * SLICES + slice].drawn = drawn;
    }
}
