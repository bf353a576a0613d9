const BLOCK_KEYS = {{ arithmetic.BLOCK_KEYS }}u;
// Heads are handled in quads of four elements.
const HEADS = {{ heads }}u;
const QUADS = {{ head_dim // 4 }}u;

fn first_visible(position: u32) -> u32 {
    return {{ "position - min(position, %du)" % (window - 1) if window else "0u" }};
}
