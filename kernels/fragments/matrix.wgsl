// One segment of a weight matrix: ROWS rows from FIRST_ROW on. A matrix above the binding limit has several.
{% include "fragments/chunk.wgsl" %}
{% include "fragments/weights/" ~ format ~ ".wgsl" %}

const FIRST_ROW = {{ first_row }}u;
const ROWS = {{ rows }}u;

{{ binding() }} var<storage, read> weights: array<StoredChunk>;

// Indices past the end are clamped, so that the reads of a tile need no branches.
fn load_weights(row: u32, chunk: u32) -> StoredChunk {
    return weights[min(row, ROWS - 1u) * CHUNKS + min(chunk, CHUNKS - 1u)];
}
