// Eight neighbouring columns: the unit in which weights and activations are read. Rows are padded to whole chunks.
struct Chunk {
    low: vec4<f32>,
    high: vec4<f32>,
}

const COLUMNS = {{ columns }}u;
const CHUNKS = (COLUMNS + 7u) / 8u;

fn add_chunk_dot(sum: f32, a: Chunk, b: Chunk) -> f32 {
    return add_dot(add_dot(sum, a.low, b.low), a.high, b.high);
}
