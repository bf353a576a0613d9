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

// Four rows are woven together, so that one read serves them all. Indices past the end are clamped, as in matrix.wgsl.
fn load_quad(expert: u32, quad: u32, any_chunk: u32) -> array<StoredChunk, 4> {
    let chunk = min(any_chunk, CHUNKS - 1u);
    let start = (expert * {{ (rows + 3) // 4 }}u + min(quad, {{ (rows - 1) // 4 }}u)) * {{ planes[4] }}u;
    var low = vec4(0u);
    var high = vec4(0u);
    var minor = vec4(0u);
    var major = vec4(0u);
{% if code_bits == 8 %}
    low = weights[start + 2u * chunk];
    high = weights[start + 2u * chunk + 1u];
{% else %}
    low = weights[start + chunk];
{% endif %}
{% if code_bits in (5, 6) %}
{% set sharing = 4 // (code_bits - 4) %}
    high = weights[start + {{ planes[1] }}u + chunk / {{ sharing }}u] >> vec4(chunk % {{ sharing }}u * {{ 8 // sharing }}u);
{% endif %}
{% for plane, first, chunks, fields in scale_planes %}
    {{ plane }} = weights[start + {{ first }}u + chunk / {{ chunks * fields }}u] >> vec4(chunk / {{ chunks }}u % {{ fields }}u * {{ 32 // fields }}u);
{% endfor %}
    return array({% for row in "xyzw" %}StoredChunk(low.{{ row }}, high.{{ row }}, minor.{{ row }}, major.{{ row }}), {% endfor %});
}

fn load_weights(expert: u32, row: u32, chunk: u32) -> StoredChunk {
    let quad = load_quad(expert, row / 4u, chunk);
    return StoredChunk(
{% for field in ("low", "high", "minor", "major") %}
        word_of(row, vec4({% for row in range(4) %}quad[{{ row }}].{{ field }}, {% endfor %})),
{% endfor %}
    );
}

// An array that is indexed at run time would leave the registers.
fn word_of(row: u32, words: vec4<u32>) -> u32 {
    let pair = select(words.xy, words.zw, (row & 2u) != 0u);
    return select(pair.x, pair.y, (row & 1u) != 0u);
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
