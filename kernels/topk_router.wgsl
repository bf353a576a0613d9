// The top-k router: a token's experts and their weights. A workgroup takes one token, and a thread ranks one expert.
{% set threads = [(experts + 31) // 32 * 32, 256] | min %}
{% include "fragments/common.wgsl" %}
{% include "fragments/readback.wgsl" %}

const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;

{{ binding() }} var<storage, read> logits: array<f32>;
{% if groups %}
{{ binding() }} var<storage, read> bias: array<f32>;
{% endif %}
{% if has_scales %}
{{ binding() }} var<storage, read> scales: array<f32>;
{% endif %}
{{ binding() }} var<storage, read_write> out: array<f32>;

var<workgroup> keys: array<u32, {{ experts }}>;
var<workgroup> ranked: array<u32, {{ experts }}>;

// Ordered as the logits are, with NaN first. So every rank has an expert, and a NaN reaches the weights.
fn key_of(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    let magnitude = bits & 0x7fffffffu;
    return select(0x80000000u + magnitude, 0x80000000u - magnitude, bits != magnitude && magnitude <= 0x7f800000u);
}

{% if groups %}
var<workgroup> sigmoids: array<f32, {{ experts }}>;
var<workgroup> group_keys: array<u32, {{ groups }}>;

// Only the experts of the groups whose two best have the highest sums keep their keys.
fn keep_best_groups(thread: u32) {
{% set members = experts // groups %}
    for (var group = thread; group < {{ groups }}u; group += {{ threads }}u) {
        var best = LOWEST;
        var second = LOWEST;
        for (var expert = group * {{ members }}u; expert < (group + 1u) * {{ members }}u; expert++) {
            let score = plus(sigmoids[expert], bias[expert]);
            second = at_least(at_most(score, best), second);
            best = at_least(score, best);
        }
        group_keys[group] = key_of(plus(best, second));
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += {{ threads }}u) {
        let own = expert / {{ members }}u;
        var rank = 0u;
        for (var other = 0u; other < {{ groups }}u; other++) {
            rank += u32(group_keys[other] > group_keys[own] || (group_keys[other] == group_keys[own] && other < own));
        }
        keys[expert] = select(0u, keys[expert], rank < {{ chosen_groups }}u);
    }
    workgroupBarrier();
}

{% endif %}
@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup);
    if token >= batch.token_count {
        return;
    }
    let row = token * {{ logits_stride }}u;
    for (var expert = thread; expert < EXPERTS; expert += {{ threads }}u) {
{% if groups %}
        sigmoids[expert] = times_sigmoid(1.0, logits[row + expert]);
        keys[expert] = key_of(plus(sigmoids[expert], bias[expert]));
{% else %}
        keys[expert] = key_of(logits[row + expert]);
{% endif %}
    }
    workgroupBarrier();
{% if groups and chosen_groups < groups %}
    keep_best_groups(thread);
{% endif %}
    for (var expert = thread; expert < EXPERTS; expert += {{ threads }}u) {
        let own = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            rank += u32(keys[other] > own || (keys[other] == own && other < expert));
        }
        ranked[rank] = expert;
    }
    workgroupBarrier();

    for (var rank = thread; rank < CHOSEN; rank += {{ threads }}u) {
        var total = 0.0;
{% if groups %}
        var weight = sigmoids[ranked[rank]];
{% if normalize %}
        for (var other = 0u; other < CHOSEN; other++) {
            total = plus(total, sigmoids[ranked[other]]);
        }
        weight = times(weight, reciprocal(plus(total, f32({{ sum_eps }}))));
{% endif %}
{% else %}
        let peak = logits[row + ranked[0]];
        for (var other = 0u; other < {{ "CHOSEN" if normalize else "EXPERTS" }}; other++) {
            total = plus(total, exponential(plus(logits[row + ranked[other]], -peak)));
        }
        let weight = times(exponential(plus(logits[row + ranked[rank]], -peak)), reciprocal(total));
{% endif %}
        out[token * {{ out_stride }}u + rank] = f32(ranked[rank]);
        out[token * {{ out_stride }}u + CHOSEN + rank] = {{ "times(weight, scales[ranked[rank]])" if has_scales else "weight" }};
        write_readback(token, rank, f32(ranked[rank]));
    }
}
