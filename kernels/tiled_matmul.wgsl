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
{% set lane_chunks = (columns + 8 * arithmetic.lanes(columns) - 1) // (8 * arithmetic.lanes(columns)) %}
{# Spreads the stores of neighbouring threads over the memory's banks. #}
{% set padding = 2 if stage_chunks == 2 else 1 %}

const THREADS = {{ threads }}u;
const STAGE_CHUNKS = {{ stage_chunks }}u;
const X_STRIDE = TILE_TOKENS + {{ padding }}u;
const WEIGHT_STRIDE = TILE_ROWS + {{ padding }}u;

// Both hold quads of columns as [quad][token or row]. The even rows come first, then the odd ones.
var<workgroup> staged_x: array<vec4<f32>, {{ 2 * stage_chunks * (tile_tokens + padding) }}>;
var<workgroup> staged_weights: array<vec4<f32>, {{ 2 * stage_chunks * (tile_rows + padding) }}>;

// The chunk that is walked at that step. It is past the end if the last lane is.
fn walked(step: u32) -> u32 {
    return select(CHUNKS, step % LANE_CHUNKS * LANES + step / LANE_CHUNKS, step < LANES * LANE_CHUNKS);
}

fn read_x(row: u32, first_step: u32, piece: u32) -> Chunk {
    let chunk = walked(first_step + piece % STAGE_CHUNKS);
{% if (columns + 7) // 8 % stage_chunks or arithmetic.lanes(columns) * lane_chunks > (columns + 7) // 8 %}
    return load_x_or_zeros(row, chunk);
{% else %}
    return load_x(row, min(chunk, CHUNKS - 1u));
{% endif %}
}

fn read_weights(tile: Tile, first_step: u32, piece: u32) -> StoredChunk {
    return load_weights(tile.expert, tile.first_row + piece / STAGE_CHUNKS, walked(first_step + piece % STAGE_CHUNKS));
}

fn stage_x(piece: u32, values: Chunk) {
    if piece < TILE_TOKENS * STAGE_CHUNKS {
        let index = piece % STAGE_CHUNKS * 2u * X_STRIDE + piece / STAGE_CHUNKS;
        staged_x[index] = values.low;
        staged_x[index + X_STRIDE] = values.high;
    }
}

fn stage_weights(piece: u32, values: Chunk) {
    if piece < TILE_ROWS * STAGE_CHUNKS {
        let row = piece / STAGE_CHUNKS;
        let index = piece % STAGE_CHUNKS * 2u * WEIGHT_STRIDE + row % 2u * (TILE_ROWS / 2u) + row / 2u;
        staged_weights[index] = values.low;
        staged_weights[index + WEIGHT_STRIDE] = values.high;
    }
}

{% macro end_lane() %}
{% for sum in range(thread_tokens * thread_rows) %}
            totals[{{ sum }}] = add_on(totals[{{ sum }}], sums[{{ sum }}]);
            sums[{{ sum }}] = zero();
{% endfor %}
{% endmacro %}
{% macro stage(ends_lanes) %}
{% for read in range(x_reads) %}
        stage_x(thread + {{ read }}u * THREADS, next_x_{{ read }});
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
{% for quad in range(2 * stage_chunks) %}
        {
{% for row in range(thread_rows) %}
{% set place = row % 2 * tile_rows // 2 + row // 2 * row_threads %}
            let row_{{ row }} = staged_weights[{{ quad }}u * WEIGHT_STRIDE + {{ place }}u + own_pair];
{% endfor %}
{% for token in range(thread_tokens) %}
            let x_{{ token }} = staged_x[{{ quad }}u * X_STRIDE + {{ token * token_threads }}u + own_token];
{% for row in range(thread_rows) %}
{% set sum = "sums[%d]" % (token * thread_rows + row) %}
            {{ sum }} = add_dot({{ sum }}, row_{{ row }}, x_{{ token }});
{% endfor %}
{% endfor %}
        }
{% if ends_lanes and quad % 2 and (quad // 2 + 1) % gcd(lane_chunks, stage_chunks) == 0 %}
        if (step + {{ quad // 2 + 1 }}u) % LANE_CHUNKS == 0u {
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
{% if row_threads % 2 == 0 and token_threads % 2 == 0 %}
    // Four neighbouring threads take a square. Two of them then always read the same quad, which makes a read cheaper.
    let own_pair = thread / 4u % {{ row_threads // 2 }}u * 2u + thread % 2u;
    let own_token = thread / {{ 2 * row_threads }}u % {{ token_threads // 2 }}u * 2u + thread / 2u % 2u;
{% else %}
    let own_pair = thread % {{ row_threads }}u;
    let own_token = thread / {{ row_threads }}u % {{ token_threads }}u;
{% endif %}

    var sums = array({% for _ in range(thread_tokens * thread_rows) %}zero(), {% endfor %});
    var totals = sums;
{% for read in range(x_reads) %}
    let x_row_{{ read }} = x_row(tile, (thread + {{ read }}u * THREADS) / STAGE_CHUNKS);
    var next_x_{{ read }} = read_x(x_row_{{ read }}, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
    var next_weights_{{ read }} = read_weights(tile, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
{% if lane_chunks > stage_chunks and lane_chunks % stage_chunks == 0 %}
    for (var first = 0u; first < LANES * LANE_CHUNKS; first += LANE_CHUNKS) {
        for (var step = first; step < first + LANE_CHUNKS; step += STAGE_CHUNKS) {
{{ stage(false) }}
        }
{{ end_lane() }}
    }
{% else %}
    for (var step = 0u; step < LANES * LANE_CHUNKS; step += STAGE_CHUNKS) {
{{ stage(true) }}
    }
{% endif %}

{% for token in range(thread_tokens) %}
{% for pair in range(thread_rows // 2) %}
{% set sum = token * thread_rows + 2 * pair %}
    finish_pair(
        tile,
        {{ token * token_threads }}u + own_token,
        2u * ({{ pair * row_threads }}u + own_pair),
        vec2(totals[{{ sum }}], totals[{{ sum + 1 }}]),
    );
{% endfor %}
{% endfor %}
}
