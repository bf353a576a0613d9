// The log-probability of a given token, and the most likely token. A workgroup takes one output.
{% include "fragments/logits.wgsl" %}
{% include "fragments/report.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;

@compute @workgroup_size(256)
fn main(invocation: Invocation) {
    let thread = invocation.thread;
    let output = group_index(invocation);
    if output >= batch.output_count {
        return;
    }
    let row = batch.outputs[output] * STRIDE;
    var best = NOBODY;
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        best = better(checked(logits[row + id], id), best);
    }
    best = workgroup_best(thread, best);
    var sum = 0.0;
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        sum += exp(logits[row + id] - best.value);
    }
    sum = workgroup_sum(thread, sum);
    if thread == 0u {
        let given = batch.targets[output];
        let tokens = array(Candidate(logits[row + given] - best.value, given), Candidate(0.0, best.id));
        reports[output] = Report(u32(best.id < VOCABULARY), sum, tokens);
    }
}
