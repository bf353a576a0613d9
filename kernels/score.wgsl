// The log-probability of a given token, and the most likely tokens. A workgroup takes one output.
{% include "fragments/logits.wgsl" %}
{% include "fragments/report.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = batch.draw_count + group_index(workgroup);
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
    if thread == 0u {
        let given = batch.targets[group_index(workgroup)];
        reports[output].is_finite = u32(best.id < VOCABULARY);
        reports[output].mass = array(mass.x, mass.y);
        reports[output].tokens[0] = Candidate(plus(logits[row + given], -best.value), given);
        reports[output].tokens[1] = Candidate(0.0, best.id);
    }
{% if top_logprobs > 1 %}

    var winner = best;
    for (var place = 2u; place <= {{ top_logprobs }}u; place++) {
        var runner_up = NOBODY;
        for (var id = thread; id < VOCABULARY; id += THREADS) {
            let candidate = Candidate(logits[row + id], id);
            if beats(winner, candidate) {
                runner_up = better(candidate, runner_up);
            }
        }
        winner = workgroup_best(thread, runner_up);
        if thread == 0u {
            reports[output].tokens[place] = Candidate(plus(winner.value, -best.value), winner.id);
        }
    }
{% endif %}
}
