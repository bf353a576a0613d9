// Eight neighbouring columns: the unit in which weights and activations are read. Rows are padded to whole chunks.
struct Chunk {
    low: vec4<f32>,
    high: vec4<f32>,
}

const COLUMNS = {{ columns }}u;
const CHUNKS = (COLUMNS + 7u) / 8u;

fn with_gain(values: Chunk, gains: Chunk) -> Chunk {
    return Chunk(times4(values.low, gains.low), times4(values.high, gains.high));
}

fn scaled(values: Chunk, factor: f32) -> Chunk {
    return with_gain(values, Chunk(vec4(factor), vec4(factor)));
}

fn added(a: Chunk, b: Chunk) -> Chunk {
    return Chunk(plus4(a.low, b.low), plus4(a.high, b.high));
}

fn add_chunk_dot(sum: f32, a: Chunk, b: Chunk) -> f32 {
    return add_dot(add_dot(sum, a.low, b.low), a.high, b.high);
}
