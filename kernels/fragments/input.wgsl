{{ binding() }} var<storage, read> x: array<Chunk>;

// The padding of an activation's row holds whatever the buffer held before, so it is read as zero.
fn load_x(token: u32, chunk: u32) -> Chunk {
    let loaded = x[token * CHUNKS + chunk];
{% if columns % 8 %}
    let column = vec4(0u, 1u, 2u, 3u) + chunk * 8u;
    return Chunk(
        select(vec4(0.0), loaded.low, column < vec4(COLUMNS)),
        select(vec4(0.0), loaded.high, column + 4u < vec4(COLUMNS)),
    );
{% else %}
    return loaded;
{% endif %}
}
