// Heads are handled in quads of four elements.
const HEADS = {{ heads }}u;
const QUADS = {{ head_dim // 4 }}u;
const TOKEN_QUADS = {{ stride // 4 }}u;

fn head_start(token: u32, head: u32) -> u32 {
    return token * TOKEN_QUADS + head * QUADS;
}
