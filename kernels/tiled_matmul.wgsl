// Matrix multiplication for prefill, which is bound by arithmetic. A workgroup takes a tile of tokens and rows,
// and stages a few columns of both in workgroup memory. One thread adds all of an output's terms, column by
// column, so no tile size changes a bit.
{% include "fragments/matmul.wgsl" %}
{% set row_threads = tile_rows // thread_rows %}
{% set token_threads = tile_tokens // thread_tokens %}
{% set threads = row_threads * token_threads %}
{% set stage_chunks = depth // 8 %}
{% set x_reads = (tile_tokens * stage_chunks + threads - 1) // threads %}
{% set weight_reads = (tile_rows * stage_chunks + threads - 1) // threads %}
{# Spreads the stores of neighbouring threads over the memory's banks. #}
{% set padding = 2 if stage_chunks == 2 else 1 %}

const THREADS = {{ threads }}u;
const STAGE_CHUNKS = {{ stage_chunks }}u;
const X_STRIDE = TILE_TOKENS + {{ padding }}u;
const WEIGHT_STRIDE = TILE_ROWS + {{ padding }}u;

// Both hold quads of columns as [quad][token or row]. The even rows come first, then the odd ones.
var<workgroup> staged_x: array<vec4<f32>, {{ 2 * stage_chunks * (tile_tokens + padding) }}>;
var<workgroup> staged_weights: array<vec4<f32>, {{ 2 * stage_chunks * (tile_rows + padding) }}>;

fn read_x(row: u32, first_chunk: u32, piece: u32) -> Chunk {
    let chunk = first_chunk + piece % STAGE_CHUNKS;
{% if (columns + 7) // 8 % stage_chunks %}
    if chunk >= CHUNKS {
        return Chunk();
    }
{% endif %}
    return load_x(row, min(chunk, CHUNKS - 1u));
}

fn read_weights(tile: Tile, first_chunk: u32, piece: u32) -> StoredChunk {
    return load_weights(tile.expert, tile.first_row + piece / STAGE_CHUNKS, first_chunk + piece % STAGE_CHUNKS);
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

    var sums: array<f32, {{ thread_tokens * thread_rows }}>;
{% for read in range(x_reads) %}
    let x_row_{{ read }} = x_row(tile, (thread + {{ read }}u * THREADS) / STAGE_CHUNKS);
    var next_x_{{ read }} = read_x(x_row_{{ read }}, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
    var next_weights_{{ read }} = read_weights(tile, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
    for (var chunk = 0u; chunk < CHUNKS; chunk += STAGE_CHUNKS) {
{% for read in range(x_reads) %}
        stage_x(thread + {{ read }}u * THREADS, next_x_{{ read }});
{% endfor %}
{% for read in range(weight_reads) %}
        stage_weights(thread + {{ read }}u * THREADS, decode(next_weights_{{ read }}));
{% endfor %}
        workgroupBarrier();

        // The next stage is on its way while this one is multiplied.
{% for read in range(x_reads) %}
        next_x_{{ read }} = read_x(x_row_{{ read }}, chunk + STAGE_CHUNKS, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
        next_weights_{{ read }} = read_weights(tile, chunk + STAGE_CHUNKS, thread + {{ read }}u * THREADS);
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
{% endfor %}
        workgroupBarrier();
    }

{% for token in range(thread_tokens) %}
{% for pair in range(thread_rows // 2) %}
{% set sum = token * thread_rows + 2 * pair %}
    finish_pair(
        tile,
        {{ token * token_threads }}u + own_token,
        2u * ({{ pair * row_threads }}u + own_pair),
        vec2(sums[{{ sum }}], sums[{{ sum + 1 }}]),
        1.0,
    );
{% endfor %}
{% endfor %}
}
