// One round of a filter: among the tokens whose rank starts as the threshold's does, a histogram of the next byte.
{% include "fragments/sampling.wgsl" %}
{% include "fragments/thresholds.wgsl" %}

const KIND = {{ kind | upper }};
const ROUND = {{ round }}u;

var<workgroup> slice_bins: array<atomic<u32>, 256>;

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup) / SLICES;
    let slice = group_index(workgroup) % SLICES;
    if output >= batch.draw_count {
        return;
    }
    let sampling = samplers[source_token(output).sequence];
    if sampling.{{ kind }} == 0 {
        return;
    }
{% if kind == "top_p" %}
    let own = own_slice(output, thread);
    let best = workgroup_best(thread, own.adjusted_best).value;
    // A power of two under which the row's probabilities add up to less than 2^31.
    let mass_scale = power_of_two(f32({{ arithmetic.MASS_BITS - 2 }}u - firstLeadingBit(workgroup_mass(thread, own.adjusted_mass).y)));
    let lowest_rank = threshold(output, thread, sampling, TOP_K);
{% endif %}
    let prefix = threshold_prefix(output, thread, sampling, KIND, ROUND);
    // WGSL promises zeroed workgroup memory, but llvmpipe does not deliver it.
    atomicStore(&slice_bins[thread], 0u);
    workgroupBarrier();

    for (var id = slice * SLICE_LENGTH + thread; id < slice_end(slice); id += THREADS) {
        let logit = adjusted[output * STRIDE + id];
        let leading = rank_of(logit) >> (24u - 8u * ROUND);
        if (leading >> 8u) == prefix{{ " && rank_of(logit) >= lowest_rank" if kind == "top_p" }} {
{% if kind == "top_p" %}
            let mass = round(exponential(score(logit, best, sampling.inverse_temperature)) * mass_scale);
{% endif %}
            atomicAdd(&slice_bins[leading & 255u], {{ "u32(mass)" if kind == "top_p" else "1u" }});
        }
    }
    workgroupBarrier();
    let amount = atomicLoad(&slice_bins[thread]);
    if amount != 0u {
        atomicAdd(&histograms[histogram_start(output, KIND, ROUND) + thread], amount);
    }
}
