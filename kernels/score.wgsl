// The log-probability of a given token, and the most likely token. A workgroup takes one output.
{% include "fragments/softmax.wgsl" %}
{% include "fragments/report.wgsl" %}

@compute @workgroup_size(256)
fn main(invocation: Invocation) {
    let thread = invocation.thread;
    let output = group_index(invocation);
    if output >= batch.output_count {
        return;
    }
    let row = batch.outputs[output] * STRIDE;
    let softmax = softmax_of(thread, row);
    let best = softmax.best;
    if thread == 0u {
        let given = batch.targets[output];
        let tokens = array(Candidate(logits[row + given] - best.value, given), Candidate(0.0, best.id));
        reports[output] = Report(u32(best.id < VOCABULARY), softmax.sum, tokens);
    }
}
