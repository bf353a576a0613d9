// backends/gpu/readout.py reads this. A log-probability is a gap less the log of the mass.
struct Report {
    is_finite: u32,
    mass: array<u32, 2>,
    // The token drawn or scored, then the most likely ones. A value is the gap to the best raw logit.
    tokens: array<Candidate, {{ 1 + top_logprobs }}>,
}

{{ binding() }} var<storage, read_write> reports: array<Report>;
