{% if x_is_bf16 is defined %}
{% set widening = "widened_x" %}
{% include "fragments/bfloat16.wgsl" %}
{% endif %}
{{ binding() }} var<storage, read> x: array<{{ "vec4<u32>" if x_is_bf16 is defined else "Chunk" }}>;

fn without_padding(values: Chunk, chunk: u32) -> Chunk {
{% if columns % 8 %}
    let column = vec4(0u, 1u, 2u, 3u) + chunk * 8u;
    return Chunk(
        select(vec4(0.0), values.low, column < vec4(COLUMNS)),
        select(vec4(0.0), values.high, column + 4u < vec4(COLUMNS)),
    );
{% else %}
    return values;
{% endif %}
}

// The padding of an activation's row holds whatever the buffer held before, so it is read as zero.
fn load_x(row: u32, chunk: u32) -> Chunk {
    return without_padding({{ "widened_x" if x_is_bf16 is defined }}(x[row * CHUNKS + chunk]), chunk);
}

fn zeros_past_end(values: Chunk, chunk: u32) -> Chunk {
    return Chunk(select(vec4(0.0), values.low, chunk < CHUNKS), select(vec4(0.0), values.high, chunk < CHUNKS));
}

fn load_x_or_zeros(row: u32, chunk: u32) -> Chunk {
    return zeros_past_end(load_x(row, min(chunk, CHUNKS - 1u)), chunk);
}
