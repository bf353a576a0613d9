{% set threads = 256 %}
{% include "fragments/logits.wgsl" %}
{% include "fragments/workgroup_sum.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;

// `sum` is over exp(logit - best.value).
struct Softmax {
    best: Candidate,
    sum: f32,
}

// The maximum and the softmax's denominator of the logits that start at `row`. Every thread gets them.
fn softmax_of(thread: u32, row: u32) -> Softmax {
    var best = NOBODY;
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        best = better(checked(logits[row + id], id), best);
    }
    best = workgroup_best(thread, best);
    var sum = 0.0;
    for (var id = thread; id < VOCABULARY; id += THREADS) {
        sum += exp(logits[row + id] - best.value);
    }
    return Softmax(best, workgroup_sum(thread, sum));
}
