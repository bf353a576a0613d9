// Applies the mask, bias and penalties to a slice, and finds its best logits.
{% include "fragments/sampling.wgsl" %}

// Where it is on, an output can draw only the tokens whose bits are set.
struct Mask {
    is_on: u32,
    bits: array<u32, (VOCABULARY + 31u) / 32u>,
}

{{ binding() }} var<storage, read> masks: array<Mask>;
{{ binding() }} var<storage, read> logits: array<f32>;
{{ binding() }} var<storage, read> biases: array<f32>;
// Twice the times that a sequence has generated a token, plus one if the token is in its prompt.
{{ binding() }} var<storage, read> counts: array<u32>;
{{ binding() }} var<storage, read_write> adjusted: array<f32>;

fn count_of(output: u32, id: u32, index: u32) -> u32 {
    var count = counts[index];
{% if batch.has_drafts %}
    for (var row = output; batch.parents[row] != NOWHERE; row = batch.parents[row]) {
        count += 2u * u32(source_token(row).id == id);
    }
{% endif %}
    return count;
}

fn adjust(raw: f32, sampling: Sampler, output: u32, id: u32, index: u32) -> f32 {
    var logit = raw;
    if sampling.is_biased != 0u {
        logit = plus(logit, biases[index]);
    }
    if sampling.is_penalised == 0u {
        return logit;
    }
    let count = count_of(output, id, index);
    if count != 0u {
        let generated = f32(count / 2u);
        logit = times(logit, select(sampling.repetition_penalty, sampling.inverse_repetition_penalty, logit > 0.0));
        logit = plus(logit, -plus(times(generated, sampling.frequency_penalty), times(sign(generated), sampling.presence_penalty)));
    }
    return logit;
}

@compute @workgroup_size(256)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let output = group_index(workgroup) / SLICES;
    let slice = group_index(workgroup) % SLICES;
    if output >= batch.draw_count {
        return;
    }
    let sequence = source_token(output).sequence;
    let sampling = samplers[sequence];
    let is_masked = masks[output].is_on != 0u;

    var raw_best = NOBODY;
    var adjusted_best = NOBODY;
    for (var id = slice * SLICE_LENGTH + thread; id < slice_end(slice); id += THREADS) {
        let raw = logits[output * STRIDE + id];
        let is_banned = is_masked && (masks[output].bits[id / 32u] & (1u << (id % 32u))) == 0u;
        let logit = select(adjust(raw, sampling, output, id, sequence * VOCABULARY + id), LOWEST, is_banned);
        adjusted[output * STRIDE + id] = logit;
        raw_best = better(checked(raw, id), raw_best);
        adjusted_best = better(Candidate(logit, id), adjusted_best);
    }
    raw_best = workgroup_best(thread, raw_best);
    adjusted_best = workgroup_best(thread, adjusted_best);
    if thread == 0u {
        slices[output * SLICES + slice] = Slice(raw_best, adjusted_best, adjusted_best, Mass(), Mass());
    }
}
