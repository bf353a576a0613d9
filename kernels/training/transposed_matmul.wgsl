// dy @ W, the gradient at a frozen matmul's input, from the weights as they are stored. A workgroup takes a tile of
// tokens and columns, and stages a few rows at a time. A sum is one chain, with which the next segment goes on.
{% set is_transposed = true %}
{% include "fragments/matmul.wgsl" %}
{% set thread_quads = thread_rows // 4 %}
{% set tile_chunks = tile_rows // 8 %}
{% set column_threads = tile_rows // thread_rows %}
{% set token_threads = tile_tokens // thread_tokens %}
{% set threads = column_threads * token_threads %}
{% set dy_reads = (tile_tokens * depth // 4 + threads - 1) // threads %}
{% set weight_reads = (depth * tile_chunks + threads - 1) // threads %}

{{ binding() }} var<storage, read> dy: array<f32>;

const THREADS = {{ threads }}u;
const TILE_CHUNKS = {{ tile_chunks }}u;
const DEPTH = {{ depth }}u;
const DY_STRIDE = TILE_TOKENS + 1u;
// Without the row that pads a matrix to an even number.
const TERMS = {{ [rows, all_rows - first_row] | min }}u;

// As [quad of rows][token], and as [row][quad of columns].
var<workgroup> staged_dy: array<vec4<f32>, {{ depth // 4 * (tile_tokens + 1) }}>;
var<workgroup> staged_weights: array<vec4<f32>, {{ depth * 2 * tile_chunks }}>;

fn read_dy(tile: Tile, first_term: u32, piece: u32) -> vec4<f32> {
    let terms = first_term + piece % (DEPTH / 4u) * 4u + vec4(0u, 1u, 2u, 3u);
    let at = x_row(tile, piece / (DEPTH / 4u)) * {{ dy_stride }}u + FIRST_ROW + min(terms, vec4(TERMS - 1u));
    return select(vec4(0.0), vec4(dy[at.x], dy[at.y], dy[at.z], dy[at.w]), terms < vec4(TERMS));
}

fn read_weights(tile: Tile, first_term: u32, piece: u32) -> StoredChunk {
    return load_weights(0u, first_term + piece / TILE_CHUNKS, tile.first_row / 8u + piece % TILE_CHUNKS);
}

fn stage_dy(piece: u32, values: vec4<f32>) {
    if piece < TILE_TOKENS * DEPTH / 4u {
        staged_dy[piece % (DEPTH / 4u) * DY_STRIDE + piece / (DEPTH / 4u)] = values;
    }
}

fn stage_weights(piece: u32, values: Chunk) {
    if piece < DEPTH * TILE_CHUNKS {
        staged_weights[2u * piece] = values.low;
        staged_weights[2u * piece + 1u] = values.high;
    }
}

fn sums_so_far(tile: Tile, place: u32, quad: u32) -> vec4<f32> {
{% if first_row %}
    let at = out_row(tile, place) * 4u * CHUNKS + 2u * min(tile.first_row / 4u + quad, 2u * CHUNKS - 1u);
    return vec4(out[at], out[at + 1u]);
{% else %}
    return vec4(zero());
{% endif %}
}

fn finish_quad(tile: Tile, place: u32, quad: u32, sums: vec4<f32>) {
    finish_pair(tile, place, 4u * quad, sums.xy);
    finish_pair(tile, place, 4u * quad + 2u, sums.zw);
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row >= OUTPUTS {
        return;
    }
    let own_quad = thread % {{ column_threads }}u;
    let own_token = thread / {{ column_threads }}u;

    var sums = array(
{% for token in range(thread_tokens) %}
{% for quad in range(thread_quads) %}
        sums_so_far(tile, {{ token * token_threads }}u + own_token, {{ quad * column_threads }}u + own_quad),
{% endfor %}
{% endfor %}
    );
{% macro read_stage(declaration, term) %}
{% for read in range(dy_reads) %}
    {{ declaration }}next_dy_{{ read }} = read_dy(tile, {{ term }}, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
    {{ declaration }}next_weights_{{ read }} = read_weights(tile, {{ term }}, thread + {{ read }}u * THREADS);
{% endfor %}
{% endmacro %}
{{ read_stage("var ", "0u") }}
    for (var term = 0u; term < TERMS; term += DEPTH) {
{% for read in range(dy_reads) %}
        stage_dy(thread + {{ read }}u * THREADS, next_dy_{{ read }});
{% endfor %}
{% for read in range(weight_reads) %}
        stage_weights(thread + {{ read }}u * THREADS, decode(next_weights_{{ read }}));
{% endfor %}
        workgroupBarrier();

        // The next stage is on its way while this one is multiplied.
{{ read_stage("    ", "term + DEPTH") }}
{% for group in range(depth // 4) %}
        {
{% for token in range(thread_tokens) %}
            let dy_{{ token }} = staged_dy[{{ group }}u * DY_STRIDE + {{ token * token_threads }}u + own_token];
{% endfor %}
{% for row in range(4) %}
{% for quad in range(thread_quads) %}
            let row_{{ row }}_{{ quad }} = staged_weights[{{ (4 * group + row) * 2 * tile_chunks + quad * column_threads }}u + own_quad];
{% for token in range(thread_tokens) %}
{% set sum = "sums[%d]" % (token * thread_quads + quad) %}
            {{ sum }} = mad4(row_{{ row }}_{{ quad }}, vec4(dy_{{ token }}[{{ row }}]), {{ sum }});
{% endfor %}
{% endfor %}
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }

{% for token in range(thread_tokens) %}
{% for quad in range(thread_quads) %}
    finish_quad(tile, {{ token * token_threads }}u + own_token, {{ quad * column_threads }}u + own_quad, sums[{{ token * thread_quads + quad }}]);
{% endfor %}
{% endfor %}
}
