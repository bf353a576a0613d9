// Storing a result a chunk at a time, added to the residual if the op after it is fused in.
{% if added_scale is not none %}
{{ binding() }} var<storage, read> residual: array<Chunk>;
{% endif %}
{% if out_is_bf16 is defined %}
{{ binding() }} var<storage, read_write> out: array<vec4<u32>>;

fn store(row: u32, chunk: u32, values: Chunk) {
    out[row * CHUNKS + chunk] = pack8xbf16(values.low, values.high);
}
{% else %}
{{ binding() }} var<storage, read_write> out: array<Chunk>;

fn store(row: u32, chunk: u32, values: Chunk) {
    let index = row * CHUNKS + chunk;
    out[index] = {{ "values" if added_scale is none else "added(residual[index], scaled(values, f32(%r)))" % added_scale }};
}
{% endif %}
