// Decode attention splits the keys at multiples of SPLIT_KEYS. For each token, head and split it leaves
// QUADS weighted sums of values, then one quad with the largest score and the sum of the weights.
// Splits are counted from the one with the first key that the token sees.
const SPLIT_KEYS = {{ split_keys }}u;

fn first_split(position: u32) -> u32 {
    return first_visible(position) / SPLIT_KEYS;
}

fn split_start(token: u32, head: u32, split: u32) -> u32 {
    return ((token * HEADS + head) * {{ max_splits }}u + split) * (QUADS + 1u);
}
