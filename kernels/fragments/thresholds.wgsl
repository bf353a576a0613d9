// Top-k and top-p each come down to a threshold on the adjusted logit. Top-k counts the tokens above it, and
// top-p adds their probabilities as integers. Either way the sums are exact, whatever order threads run in.
const TOP_K = 0u;
const TOP_P = 1u;

{{ binding() }} var<storage, read> adjusted: array<f32>;
{{ binding() }} var<storage, read_write> histograms: array<atomic<u32>>;

// From the highest byte down.
var<workgroup> bins: array<u32, 256>;
var<workgroup> bin_groups: array<u32, 16>;

// An integer that orders as the logit does. Both zeros get the same one.
fn rank_of(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn histogram_start(output: u32, kind: u32, round: u32) -> u32 {
    return output * OUTPUT_BINS + (kind * ROUNDS + round) * THREADS;
}

// The first `rounds` bytes of the threshold's rank, from the histograms made so far.
fn threshold_prefix(output: u32, thread: u32, sampling: Sampler, kind: u32, rounds: u32) -> u32 {
    var prefix = 0u;
    var needed = sampling.top_k;
    for (var round = 0u; round < rounds; round++) {
        workgroupBarrier();
        bins[thread] = atomicLoad(&histograms[histogram_start(output, kind, round) + 255u - thread]);
        workgroupBarrier();
        if thread < 16u {
            bin_groups[thread] = 0u{% for bin in range(16) %} + bins[16u * thread + {{ bin }}u]{% endfor %};
        }
        workgroupBarrier();
        if kind == TOP_P && round == 0u {
            let mass = 0u{% for group in range(16) %} + bin_groups[{{ group }}]{% endfor %};
            let high = vec2(mass, sampling.top_p) >> vec2(16u);
            let crossed = (high * (vec2(sampling.top_p, mass) & vec2(0xffffu))) >> vec2(16u);
            needed = max(high.x * high.y + crossed.x + crossed.y, 1u);
        }
        var group = 0u;
        for (; group < 15u && bin_groups[group] < needed; group++) {
            needed -= bin_groups[group];
        }
        var bin = 16u * group;
        for (; bin < 16u * group + 15u && bins[bin] < needed; bin++) {
            needed -= bins[bin];
        }
        prefix = (prefix << 8u) | (255u - bin);
    }
    return prefix;
}

// The lowest rank that a finished filter keeps.
fn threshold(output: u32, thread: u32, sampling: Sampler, kind: u32) -> u32 {
    let is_on = select(sampling.top_p != 0u, sampling.top_k != 0u, kind == TOP_K);
    return threshold_prefix(output, thread, sampling, kind, select(0u, ROUNDS, is_on));
}
