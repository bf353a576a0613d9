// The argmax of a row of logits, with a workgroup of 256 threads.
{% set threads = 256 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/masses.wgsl" %}

const THREADS = {{ threads }}u;
const VOCABULARY = {{ vocabulary }}u;
const STRIDE = {{ stride }}u;

struct Candidate {
    value: f32,
    id: u32,
}

const NOBODY = Candidate(LOWEST, 0xffffffffu);

var<workgroup> candidate_values: array<f32, {{ threads }}>;
var<workgroup> candidate_ids: array<u32, {{ threads }}>;

fn beats(a: Candidate, b: Candidate) -> bool {
    return a.value > b.value || (a.value == b.value && a.id < b.id);
}

fn better(a: Candidate, b: Candidate) -> Candidate {
    if beats(a, b) {
        return a;
    }
    return b;
}

// Every thread gets the best of all threads' candidates.
fn workgroup_best(thread: u32, candidate: Candidate) -> Candidate {
    var best = candidate;
    workgroupBarrier();
{% for half in halvings(threads) %}
    if thread >= {{ half }}u && thread < {{ 2 * half }}u {
        candidate_values[thread] = best.value;
        candidate_ids[thread] = best.id;
    }
    workgroupBarrier();
    if thread < {{ half }}u {
        best = better(Candidate(candidate_values[thread + {{ half }}u], candidate_ids[thread + {{ half }}u]), best);
    }
{% endfor %}
    if thread == 0u {
        candidate_values[0] = best.value;
        candidate_ids[0] = best.id;
    }
    workgroupBarrier();
    return Candidate(candidate_values[0], candidate_ids[0]);
}

// A NaN or an infinity becomes an id past the vocabulary that beats all others, which is how it gets reported.
fn checked(logit: f32, id: u32) -> Candidate {
    return Candidate(select(-LOWEST, logit, is_finite(logit)), select(VOCABULARY, id, is_finite(logit)));
}
