// The router's output: a token's CHOSEN expert ids, then their weights. A member is token * CHOSEN + rank.
{{ binding() }} var<storage, read> choices: array<f32>;

fn expert_of(member: u32) -> u32 {
    return u32(choices[member / CHOSEN * {{ choices_stride }}u + member % CHOSEN]);
}

fn weight_of(token: u32, rank: u32) -> f32 {
    return choices[token * {{ choices_stride }}u + CHOSEN + rank];
}
