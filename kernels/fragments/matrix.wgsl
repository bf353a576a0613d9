// One segment of a weight matrix: ROWS rows from FIRST_ROW on, for each expert in turn if it has experts.
// A matrix above the binding limit, or in several formats, has several segments.
{% include "fragments/chunk.wgsl" %}
{% include "fragments/weights/" ~ format ~ ".wgsl" %}

const FIRST_ROW = {{ first_row }}u;
const ROWS = {{ rows }}u;
{% if not planes %}

{{ binding() }} var<storage, read> weights: array<StoredChunk>;

// Indices past the end are clamped, so that the reads of a tile need no branches.
fn load_weights(expert: u32, row: u32, chunk: u32) -> StoredChunk {
    return weights[(expert * ROWS + min(row, ROWS - 1u)) * CHUNKS + min(chunk, CHUNKS - 1u)];
}
{% endif %}
