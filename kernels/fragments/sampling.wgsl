// Sampling cuts each output's logits into slices, a workgroup to a slice. It runs as sample_scan, sample_sum,
// four rounds of sample_histogram for each of top-k and top-p, sample_draw and sample_finish.
// Greedy decoding needs only the first two and the last.
{% include "fragments/logits.wgsl" %}

const SLICE_LENGTH = {{ slice_length }}u;
// At most one for each thread.
const SLICES = (VOCABULARY + SLICE_LENGTH - 1u) / SLICE_LENGTH;
// A filter finds its threshold a byte at a time, so it has four histograms with a bin for each thread.
const ROUNDS = 4u;
const OUTPUT_BINS = 2u * ROUNDS * THREADS;

// backends/gpu/readout.py writes this. Zero turns off temperature, top-k and top-p.
struct Sampler {
    key_low: u32,
    key_high: u32,
    inverse_temperature: f32,
    score_floor: f32,
    top_k: u32,
    top_p: u32,  // in units of 2^-32
    is_biased: u32,
    is_penalised: u32,
    repetition_penalty: f32,
    inverse_repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
}

// "Raw" is the model's own logit, and "adjusted" is after the mask, bias and penalties. A mass is relative to the
// row's best token; the adjusted one is at the sampler's temperature.
struct Slice {
    raw_best: Candidate,
    adjusted_best: Candidate,
    drawn: Candidate,
    raw_mass: Mass,
    adjusted_mass: Mass,
}

{{ binding() }} var<storage, read> samplers: array<Sampler>;
{{ binding() }} var<storage, read_write> slices: array<Slice>;

fn source_token(output: u32) -> Token {
    return batch.tokens[batch.outputs[output]];
}

fn slice_end(slice: u32) -> u32 {
    return min((slice + 1u) * SLICE_LENGTH, VOCABULARY);
}

// A token's log-probability at the sampler's temperature, less that of the best token.
fn score(logit: f32, best: f32, inverse_temperature: f32) -> f32 {
    return times(max(plus(logit, -best), -f32({{ max_logit_gap }})), inverse_temperature);
}

// The slice with this thread's number or, past the last, a neutral one.
fn own_slice(output: u32, thread: u32) -> Slice {
    if thread < SLICES {
        return slices[output * SLICES + thread];
    }
    return Slice(NOBODY, NOBODY, NOBODY, Mass(), Mass());
}
