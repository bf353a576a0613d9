// A quantised row, as backends/wgpu/planes.py lays it out. The format sets `code_bits` and `scale_planes`:
// for each, its name, its first word, the chunks that share a field, and the fields in a word.
{{ binding() }} var<storage, read> weights: array<u32>;

// Each word is shifted so that the chunk's own field comes first.
struct StoredChunk {
    low: u32,
    high: u32,
    minor: u32,
    major: u32,
}

fn load_stored(row: u32, chunk: u32) -> StoredChunk {
    let start = row * {{ planes[4] }}u;
    var stored = StoredChunk();
{% if code_bits == 8 %}
    stored.low = weights[start + 2u * chunk];
    stored.high = weights[start + 2u * chunk + 1u];
{% else %}
    stored.low = weights[start + chunk];
{% endif %}
{% if code_bits in (5, 6) %}
{% set sharing = 4 // (code_bits - 4) %}
    stored.high = weights[start + {{ planes[1] }}u + chunk / {{ sharing }}u] >> (chunk % {{ sharing }}u * {{ 8 // sharing }}u);
{% endif %}
{% for plane, first, chunks, fields in scale_planes %}
    let {{ plane }} = chunk / {{ chunks }}u;
    stored.{{ plane }} = weights[start + {{ first }}u + {{ plane }} / {{ fields }}u] >> ({{ plane }} % {{ fields }}u * {{ 32 // fields }}u);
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

// scale * code - offset, with the one rounding that GGML has. A byte is converted where it stands, which spares a shift.
fn dequantize(stored: StoredChunk, scale: f32, offset: f32) -> Chunk {
    let codes = codes_of(stored);
    let bytes = vec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u);
    let scales = scale * vec4(1.0, 0x1p-8f, 0x1p-16f, 0x1p-24f);
    return Chunk(
        fma(vec4<f32>(vec4(codes.x) & bytes), scales, vec4(-offset)),
        fma(vec4<f32>(vec4(codes.y) & bytes), scales, vec4(-offset)),
    );
}
