// Storing a result a chunk at a time, added to the residual if the op after it is fused in.
{% if added_scale is not none %}
{{ binding() }} var<storage, read> residual: array<Chunk>;
{% endif %}
{{ binding() }} var<storage, read_write> out: array<Chunk>;

fn store(row: u32, chunk: u32, values: Chunk) {
    let index = row * CHUNKS + chunk;
    out[index] = {{ "values" if added_scale is none else "added(residual[index], scaled(values, f32(%r)))" % added_scale }};
}
