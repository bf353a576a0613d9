{% include "fragments/workgroup.wgsl" %}
{% include "fragments/floats.wgsl" %}

// backends/gpu/step_layout.py writes these, from the Step of backends/step.py.
const NOWHERE = 0xffffffffu;

struct Token {
    id: u32,
    position: u32,
    sequence: u32,
    state_copy: u32,
    adaptation: u32,
    cache_slots: array<u32, {{ batch.pools }}>,
}

struct QueryTile {
    first_token: u32,
    tokens: u32,
}

struct Span {
    first_token: u32,
    tokens: u32,
    source_state: u32,
    final_state: u32,
}

struct Batch {
    token_count: u32,
    output_count: u32,
    draw_count: u32,
    lone_count: u32,
    query_tile_count: u32,
    key_split_count: u32,
    span_count: u32,
    tokens: array<Token, {{ batch.rows }}>,
    query_tiles: array<QueryTile, {{ batch.rows }}>,
    spans: array<Span, {{ batch.rows }}>,
    outputs: array<u32, {{ batch.rows }}>,
    targets: array<u32, {{ batch.rows }}>,
    parents: array<u32, {{ batch.rows }}>,
    page_tables: array<u32>,
}

{{ binding() }} var<storage, read> batch: Batch;

{% include "fragments/arithmetic.wgsl" %}
{% if axis is defined %}

// The number of rows along the op's axis.
fn row_count() -> u32 {
    return batch.{{ "token_count" if axis == "tokens" else "output_count" }};
}
{% endif %}
