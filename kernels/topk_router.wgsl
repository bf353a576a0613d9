// The top-k router: a token's experts and their weights. A workgroup takes one token, and a thread ranks one expert.
{% set threads = [(experts + 31) // 32 * 32, 256] | min %}
{% include "fragments/common.wgsl" %}
{% include "fragments/readback.wgsl" %}

const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;

{{ binding() }} var<storage, read> logits: array<f32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

var<workgroup> keys: array<u32, {{ experts }}>;
var<workgroup> ranked: array<u32, {{ experts }}>;

// Ordered as the logits are, with NaN first. So every rank has an expert, and a NaN reaches the weights.
fn key_of(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    let magnitude = bits & 0x7fffffffu;
    return select(0x80000000u + magnitude, 0x80000000u - magnitude, bits != magnitude && magnitude <= 0x7f800000u);
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup);
    if token >= batch.token_count {
        return;
    }
    let row = token * {{ logits_stride }}u;
    for (var expert = thread; expert < EXPERTS; expert += {{ threads }}u) {
        keys[expert] = key_of(logits[row + expert]);
    }
    workgroupBarrier();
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
        let peak = logits[row + ranked[0]];
        var total = 0.0;
        for (var other = 0u; other < {{ "CHOSEN" if normalize else "EXPERTS" }}; other++) {
            total = plus(total, exponential(plus(logits[row + ranked[other]], -peak)));
        }
        out[token * {{ out_stride }}u + rank] = f32(ranked[rank]);
        out[token * {{ out_stride }}u + CHOSEN + rank] = times(exponential(plus(logits[row + ranked[rank]], -peak)), reciprocal(total));
        write_readback(token, rank, f32(ranked[rank]));
    }
}
