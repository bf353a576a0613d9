{% include "fragments/logits.wgsl" %}

{{ binding() }} var<storage, read> logits: array<f32>;

// `sum` is over exp(logit - best.value).
struct Softmax {
    best: Candidate,
    sum: f32,
}

// Of the row that starts there. Every thread gets it.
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
