// Decode attention gives each block of keys to a workgroup. For each token, head and block it leaves a split:
// QUADS weighted sums of values, then one quad with the block's peak and the sum of its weights.
// Splits are counted from the one with the first key that the token sees.
fn first_split(position: u32) -> u32 {
    return first_visible(position) / BLOCK_KEYS;
}

fn split_start(token: u32, head: u32, split: u32) -> u32 {
    return ((token * HEADS + head) * {{ max_splits }}u + split) * (QUADS + 1u);
}
