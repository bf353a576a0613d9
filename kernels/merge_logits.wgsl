// Merges the logits of an ensemble's members into the row that the sampling kernels read. A thread takes one token.
{% set threads = 256 %}
{% include "fragments/common.wgsl" %}

const VOCABULARY = {{ vocabulary }}u;
const GROUPS = (VOCABULARY + {{ threads - 1 }}u) / {{ threads }}u;
{% for strategy in strategies %}
const {{ strategy | upper }} = {{ loop.index0 }}u;
{% endfor %}

// backends/gpu/readout.py writes these two, from those of backends/sampler.py.
struct Term {
    seat: u32,
    best_token: u32,
    best_logprob: f32,
    weight: f32,
}

struct Merge {
    strategy: u32,
    inverse_temperature: f32,
    first_term: u32,
    stop_term: u32,
}

{{ binding() }} var<storage, read> merges: array<Merge>;
{{ binding() }} var<storage, read> terms: array<Term>;
{{ binding() }} var<storage, read> seats: array<f32>;
{{ binding() }} var<storage, read_write> logits: array<f32>;

fn logit(term: Term, id: u32) -> f32 {
    return seats[term.seat * {{ seat_stride }}u + id];
}

fn normaliser(term: Term) -> f32 {
    return plus(logit(term, term.best_token), -term.best_logprob);
}

fn logprob(term: Term, id: u32) -> f32 {
    return plus(logit(term, id), -normaliser(term));
}

fn merged(merge: Merge, id: u32) -> f32 {
    var sum = 0.0;
    if merge.strategy == WEIGHTED {
        for (var index = merge.first_term; index < merge.stop_term; index++) {
            sum = plus(sum, times(terms[index].weight, logit(terms[index], id)));
        }
        return sum;
    }
    var highest = LOWEST;
    for (var index = merge.first_term; index < merge.stop_term; index++) {
        highest = max(highest, logprob(terms[index], id));
    }
    let offset = normaliser(terms[merge.first_term]);
    if merge.strategy == MAX {
        return plus(highest, offset);
    }
    for (var index = merge.first_term; index < merge.stop_term; index++) {
        sum = plus(sum, times(terms[index].weight, exponential(plus(logprob(terms[index], id), -highest))));
    }
    return plus(plus(highest, logarithm(sum)), offset);
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup) / GROUPS;
    let id = group_index(workgroup) % GROUPS * {{ threads }}u + thread;
    if output >= batch.output_count || id >= VOCABULARY {
        return;
    }
    logits[output * {{ stride }}u + id] = times(merged(merges[output], id), merges[output].inverse_temperature);
}
