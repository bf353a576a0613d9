// A quantised row, as backends/gpu/packing.py lays it out. The format sets `code_bits` and `scale_planes`:
// for each, its name, its first word, the chunks that share a field, and the fields in a word.
{{ binding() }} var<storage, read> weights: array<vec4<u32>>;

// Each word is shifted so that the chunk's own field comes first.
struct StoredChunk {
    low: u32,
    high: u32,
    minor: u32,
    major: u32,
}

// All four rows' words are read. The compiler then makes one read for a tile's four rows.
fn word_of(row: u32, index: u32) -> u32 {
    let words = weights[index];
    let pair = select(words.xy, words.zw, (row & 2u) != 0u);
    return select(pair.x, pair.y, (row & 1u) != 0u);
}

// Indices past the end are clamped, as in matrix.wgsl.
fn load_weights(expert: u32, row: u32, any_chunk: u32) -> StoredChunk {
    let chunk = min(any_chunk, CHUNKS - 1u);
    let start = (expert * {{ (rows + 3) // 4 }}u + min(row / 4u, {{ (rows - 1) // 4 }}u)) * {{ planes[4] }}u;
    var stored = StoredChunk();
{% if code_bits == 8 %}
    stored.low = word_of(row, start + 2u * chunk);
    stored.high = word_of(row, start + 2u * chunk + 1u);
{% else %}
    stored.low = word_of(row, start + chunk);
{% endif %}
{% if code_bits in (5, 6) %}
{% set sharing = 4 // (code_bits - 4) %}
    stored.high = word_of(row, start + {{ planes[1] }}u + chunk / {{ sharing }}u) >> (chunk % {{ sharing }}u * {{ 8 // sharing }}u);
{% endif %}
{% for plane, first, chunks, fields in scale_planes %}
    let {{ plane }} = chunk / {{ chunks }}u;
    stored.{{ plane }} = word_of(row, start + {{ first }}u + {{ plane }} / {{ fields }}u) >> ({{ plane }} % {{ fields }}u * {{ 32 // fields }}u);
{% endfor %}
    return stored;
}

// A byte for each code: the first quad, then the second.
fn codes_of(stored: StoredChunk) -> vec2<u32> {
{% if code_bits == 8 %}
    return vec2(stored.low, stored.high);
{% else %}
    let low = vec2(stored.low, stored.low >> 4u) & vec2(0x0f0f0f0fu);
{% if code_bits == 4 %}
    return low;
{% else %}
    return low | (vec2(stored.high << 4u, stored.high << {{ 8 - code_bits }}u) & vec2({{ "0x10101010u" if code_bits == 5 else "0x30303030u" }}));
{% endif %}
{% endif %}
}
