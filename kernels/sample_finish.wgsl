// Joins an output's slices: reports the drawn token and the most likely ones, and feeds the token to the next step.
{% include "fragments/sampling.wgsl" %}
{% include "fragments/report.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;
{{ binding() }} var<storage, read_write> counts: array<u32>;
{{ binding() }} var<storage, read_write> last_drawn: array<u32>;
{{ binding() }} var<storage, read_write> histograms: array<u32>;

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup);
    if output >= batch.draw_count {
        return;
    }
    // The next step's filters count from zero.
    for (var bin = thread; bin < OUTPUT_BINS; bin += THREADS) {
        histograms[output * OUTPUT_BINS + bin] = 0u;
    }
    let sequence = source_token(output).sequence;
    let own = own_slice(output, thread);
    let best = workgroup_best(thread, own.raw_best);
    let mass = workgroup_mass(thread, own.raw_mass);
    // Steps are already queued behind this one, so even broken logits must yield a real token.
    let drawn = min(workgroup_best(thread, own.drawn).id, VOCABULARY - 1u);
    if thread == 0u {
        last_drawn[sequence] = drawn;
{% if counts_draws %}
        counts[sequence * VOCABULARY + drawn] += 2u;
{% endif %}
        reports[output].is_finite = u32(best.id < VOCABULARY);
        reports[output].mass = array(mass.x, mass.y);
        reports[output].tokens[0] = Candidate(plus(logits[output * STRIDE + drawn], -best.value), drawn);
    }
{% if top_logprobs %}

    // Each thread offers its slice's best. The slice that wins a place is searched again for its runner-up.
    var offer = own.raw_best;
    for (var place = 1u; place <= {{ top_logprobs }}u; place++) {
        let winner = workgroup_best(thread, offer);
        let slice = min(winner.id, VOCABULARY - 1u) / SLICE_LENGTH;
        var runner_up = NOBODY;
        for (var id = slice * SLICE_LENGTH + thread; id < slice_end(slice); id += THREADS) {
            let candidate = Candidate(logits[output * STRIDE + id], id);
            if beats(winner, candidate) {
                runner_up = better(candidate, runner_up);
            }
        }
        runner_up = workgroup_best(thread, runner_up);
        if thread == slice {
            offer = runner_up;
            reports[output].tokens[place] = Candidate(plus(winner.value, -best.value), winner.id);
        }
    }
{% endif %}
}
