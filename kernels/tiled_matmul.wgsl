// Matrix multiplication for many tokens, which is bound by arithmetic. A workgroup takes a tile of tokens and rows,
// and stages a few columns of both in workgroup memory. One thread adds all of an output's terms, lane by
// lane: it walks through the chunks in that order, and moves its sums to the totals where a lane ends.
{% include "fragments/matmul.wgsl" %}
{% set row_threads = tile_rows // thread_rows %}
{% set token_threads = tile_tokens // thread_tokens %}
{% set threads = row_threads * token_threads %}
{% set stage_chunks = depth // 8 %}
{% set x_reads = (tile_tokens * stage_chunks + threads - 1) // threads %}
{% set weight_reads = (tile_rows * stage_chunks + threads - 1) // threads %}
{% set lanes = arithmetic.lanes(columns) %}
{% set lane_chunks = (columns + 8 * lanes - 1) // (8 * lanes) %}
{% set has_whole_lanes = stage_chunks % lane_chunks == 0 %}
{# A thread's tokens and rows come in runs of up to four, each of which is one read. #}
{% set token_run, row_run = gcd(thread_tokens, 4), gcd(thread_rows, 4) %}

const THREADS = {{ threads }}u;
const STAGE_CHUNKS = {{ stage_chunks }}u;
const STEPS = LANES * LANE_CHUNKS;

// As [column][run][token or row]. A run is no vector, because several threads write it.
var<workgroup> staged_x: array<array<array<f32, {{ token_run }}>, {{ tile_tokens // token_run }}>, {{ depth }}>;
var<workgroup> staged_weights: array<array<array<f32, {{ row_run }}>, {{ tile_rows // row_run }}>, {{ depth }}>;

// The chunk that is walked at that step. It is past the end if the last lane is.
fn walked(step: u32) -> u32 {
    return select(CHUNKS, step % LANE_CHUNKS * LANES + step / LANE_CHUNKS, step < STEPS);
}

fn read_x(row: u32, first_step: u32, piece: u32) -> Chunk {
    return load_x(row, min(walked(first_step + piece / TILE_TOKENS), CHUNKS - 1u));
}

// Done when it is staged, since to do it at once would wait for the read.
fn or_zeros(values: Chunk, first_step: u32, piece: u32) -> Chunk {
{% if lanes * lane_chunks > (columns + 7) // 8 or lanes * lane_chunks % stage_chunks %}
    return zeros_past_end(values, walked(first_step + piece / TILE_TOKENS));
{% else %}
    return values;
{% endif %}
}

fn read_weights(tile: Tile, first_step: u32, piece: u32) -> StoredChunk {
    return load_weights(tile.expert, tile.first_row + piece % TILE_ROWS, walked(first_step + piece / TILE_ROWS));
}
{% for name, size, run in (("x", "TILE_TOKENS", token_run), ("weights", "TILE_ROWS", row_run)) %}

fn stage_{{ name }}(piece: u32, values: Chunk) {
    if piece < {{ size }} * STAGE_CHUNKS {
        let first = piece / {{ size }} % STAGE_CHUNKS * 8u;  // the modulus lets a compiler drop the bounds checks
{% for column in range(8) %}
        staged_{{ name }}[first + {{ column }}u][piece % {{ size }} / {{ run }}u][piece % {{ run }}u] = values.{{ ("low", "high")[column // 4] }}[{{ column % 4 }}];
{% endfor %}
    }
}
{% endfor %}

{% macro end_lane() %}
{% for sum in range(thread_tokens * thread_rows) %}
            totals[{{ sum }}] = add_on(totals[{{ sum }}], sums[{{ sum }}]);
{% if not has_whole_lanes %}
            sums[{{ sum }}] = zero();
{% endif %}
{% endfor %}
{% endmacro %}
{% macro stage(ends_lanes) %}
{% for read in range(x_reads) %}
        stage_x(thread + {{ read }}u * THREADS, or_zeros(next_x_{{ read }}, step, thread + {{ read }}u * THREADS));
{% endfor %}
{% for read in range(weight_reads) %}
        stage_weights(thread + {{ read }}u * THREADS, decode(next_weights_{{ read }}));
{% endfor %}
        workgroupBarrier();

        // The next stage is on its way while this one is multiplied.
{% for read in range(x_reads) %}
        next_x_{{ read }} = read_x(x_row_{{ read }}, step + STAGE_CHUNKS, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
        next_weights_{{ read }} = read_weights(tile, step + STAGE_CHUNKS, thread + {{ read }}u * THREADS);
{% endfor %}
{% for column in range(depth) %}
        {
{% for run in range(thread_rows // row_run) %}
            let rows_{{ run }} = staged_weights[{{ column }}][{{ run * row_threads }}u + own_rows];
{% endfor %}
{% for run in range(thread_tokens // token_run) %}
            let x_{{ run }} = staged_x[{{ column }}][{{ run * token_threads }}u + own_tokens];
{% endfor %}
{% for token in range(thread_tokens) %}
{# To and fro, so that each product shares an operand with the one before it. #}
{% for row in range(thread_rows) | sort(reverse=token % 2) %}
{% set sum = "sums[%d]" % (token * thread_rows + row) %}
{% set so_far = "zero()" if has_whole_lanes and column % (8 * lane_chunks) == 0 else sum %}
            {{ sum }} = mad(rows_{{ row // row_run }}[{{ row % row_run }}], x_{{ token // token_run }}[{{ token % token_run }}], {{ so_far }});
{% endfor %}
{% endfor %}
        }
{% if ends_lanes and (column + 1) % (8 * gcd(lane_chunks, stage_chunks)) == 0 %}
        {{ "if (step + %du) %% LANE_CHUNKS == 0u " % (column // 8 + 1) if not has_whole_lanes }}{
{{ end_lane() }}
        }
{% endif %}
{% endfor %}
        workgroupBarrier();
{% endmacro %}
@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row >= ROWS {
        return;
    }
{% include "fragments/thread_place.wgsl" %}

    var sums = array({% for _ in range(thread_tokens * thread_rows) %}zero(), {% endfor %});
    var totals = sums;
{% for read in range(x_reads) %}
    let x_row_{{ read }} = x_row(tile, (thread + {{ read }}u * THREADS) % TILE_TOKENS);
    var next_x_{{ read }} = read_x(x_row_{{ read }}, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
    var next_weights_{{ read }} = read_weights(tile, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
{% if lane_chunks > stage_chunks and lane_chunks % stage_chunks == 0 %}
    for (var first = 0u; first < STEPS; first += LANE_CHUNKS) {
        for (var step = first; step < first + LANE_CHUNKS; step += STAGE_CHUNKS) {
{{ stage(false) }}
        }
{{ end_lane() }}
    }
{% else %}
    for (var step = 0u; step < STEPS; step += STAGE_CHUNKS) {
{{ stage(true) }}
    }
{% endif %}

{% for token in range(thread_tokens) %}
{% for row in range(0, thread_rows, 2) %}
{% set sum = token * thread_rows + row %}
    finish_pair(
        tile,
        ({{ token // token_run * token_threads }}u + own_tokens) * {{ token_run }}u + {{ token % token_run }}u,
        ({{ row // row_run * row_threads }}u + own_rows) * {{ row_run }}u + {{ row % row_run }}u,
        vec2(totals[{{ sum }}], totals[{{ sum + 1 }}]),
    );
{% endfor %}
{% endfor %}
}
