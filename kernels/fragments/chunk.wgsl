// Eight neighbouring columns: the unit in which weights and activations are read. Rows are padded to whole chunks.
struct Chunk {
    low: vec4<f32>,
    high: vec4<f32>,
}

const COLUMNS = {{ columns }}u;
const CHUNKS = (COLUMNS + 7u) / 8u;

fn scaled(values: Chunk, factor: f32) -> Chunk {
    return Chunk(values.low * factor, values.high * factor);
}

fn with_gain(values: Chunk, gains: Chunk) -> Chunk {
    return Chunk(values.low * gains.low, values.high * gains.high);
}

fn add_scaled(sum: Chunk, values: Chunk, factor: f32) -> Chunk {
    return Chunk(fma(values.low, vec4(factor), sum.low), fma(values.high, vec4(factor), sum.high));
}

fn add_chunk_dot(sum: f32, a: Chunk, b: Chunk) -> f32 {
    return add_dot(add_dot(sum, a.low, b.low), a.high, b.high);
}
