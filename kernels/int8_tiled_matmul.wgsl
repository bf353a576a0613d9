// Matrix multiplication in int8 for many tokens. A workgroup takes a tile of tokens and rows, and stages a few blocks
// of both in workgroup memory. Rows go in quads, as they are stored, and one thread chains all of a result's terms.
{% include "fragments/matmul.wgsl" %}
{% set quads = tile_rows // 4 %}
{% set row_threads = tile_rows // thread_rows %}
{% set token_threads = tile_tokens // thread_tokens %}
{% set threads = row_threads * token_threads %}
{% set stage_blocks = depth // 32 %}
{% set x_reads = (2 * tile_tokens * stage_blocks + threads - 1) // threads %}
{% set weight_reads = (4 * quads * stage_blocks + threads - 1) // threads %}
{% set has_two_parts = layouts[format].has_minimum or layouts[format].has_halves %}

const THREADS = {{ threads }}u;
const STAGE_BLOCKS = {{ stage_blocks }}u;
const STAGE_HALVES = 2u * STAGE_BLOCKS;
const STAGE_CHUNKS = 4u * STAGE_BLOCKS;
// The padding spreads the stores of neighbouring threads over the memory's banks.
const X_STRIDE = TILE_TOKENS + {{ [4 // stage_blocks, 1] | max }}u;
const QUADS = {{ quads }}u;
const WEIGHT_STRIDE = 2u * QUADS + {{ 2 if stage_blocks == 1 else 1 }}u;

// As [half of a block][token], and [block][token].
var<workgroup> staged_x: array<vec4<u32>, {{ 2 * stage_blocks * (tile_tokens + [4 // stage_blocks, 1] | max) }}>;
var<workgroup> staged_x_factors: array<f32, {{ 2 * stage_blocks * tile_tokens }}>;
// As [chunk][word][quad], and [block][part][quad]. A vector has a quad's four rows.
var<workgroup> staged_weights: array<vec4<u32>, {{ 4 * stage_blocks * (2 * quads + 2) }}>;
var<workgroup> staged_factors: array<vec4<f32>, {{ 2 * stage_blocks * quads }}>;

// The two threads that stage a block of x take one of its two factors each.
struct Half {
    codes: vec4<u32>,
    factor: f32,
}

fn read_x(row: u32, first_block: u32, piece: u32) -> Half {
    let half = 2u * first_block + piece % STAGE_HALVES;
    let both = x_factors(row, half / 2u);
    return Half(x_codes(row, half), select(both.x, both.y, half % 2u == 1u));
}

fn read_weights(tile: Tile, first_block: u32, piece: u32) -> array<StoredChunk, 4> {
    return load_quad(tile.expert, tile.first_row / 4u + piece / STAGE_CHUNKS, 4u * first_block + piece % STAGE_CHUNKS);
}

fn stage_x(piece: u32, half: Half) {
    if piece < TILE_TOKENS * STAGE_HALVES {
        staged_x[piece % STAGE_HALVES * X_STRIDE + piece / STAGE_HALVES] = half.codes;
        staged_x_factors[piece % STAGE_HALVES * TILE_TOKENS + piece / STAGE_HALVES] = half.factor;
    }
}

fn stage_weights(piece: u32, quad: array<StoredChunk, 4>) {
    if piece < QUADS * STAGE_CHUNKS {
        let chunk = piece % STAGE_CHUNKS;
{% for row in range(4) %}
        let row_{{ row }} = integers_of(quad[{{ row }}]);
{% endfor %}
        staged_weights[chunk * WEIGHT_STRIDE + piece / STAGE_CHUNKS] = vec4(row_0.x, row_1.x, row_2.x, row_3.x);
        staged_weights[chunk * WEIGHT_STRIDE + QUADS + piece / STAGE_CHUNKS] = vec4(row_0.y, row_1.y, row_2.y, row_3.y);
        if chunk % {{ 2 if has_two_parts else 4 }}u == 0u {
            let is_second = chunk % 4u == 2u;
            staged_factors[chunk / 2u * QUADS + piece / STAGE_CHUNKS] = vec4({% for row in range(4) %}part_factor(quad[{{ row }}], is_second), {% endfor %});
        }
    }
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row >= ROWS {
        return;
    }
{% include "fragments/thread_place.wgsl" %}

    var totals = array({% for _ in range(thread_tokens * thread_rows) %}zero(), {% endfor %});
{% for read in range(x_reads) %}
    let x_row_{{ read }} = x_row(tile, (thread + {{ read }}u * THREADS) / STAGE_HALVES);
    var next_x_{{ read }} = read_x(x_row_{{ read }}, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
    var next_weights_{{ read }} = read_weights(tile, 0u, thread + {{ read }}u * THREADS);
{% endfor %}
    for (var first_block = 0u; first_block < BLOCKS; first_block += STAGE_BLOCKS) {
{% for read in range(x_reads) %}
        stage_x(thread + {{ read }}u * THREADS, next_x_{{ read }});
{% endfor %}
{% for read in range(weight_reads) %}
        stage_weights(thread + {{ read }}u * THREADS, next_weights_{{ read }});
{% endfor %}
        workgroupBarrier();

        // The next stage is on its way while this one is multiplied.
{% for read in range(x_reads) %}
        next_x_{{ read }} = read_x(x_row_{{ read }}, first_block + STAGE_BLOCKS, thread + {{ read }}u * THREADS);
{% endfor %}
{% for read in range(weight_reads) %}
        next_weights_{{ read }} = read_weights(tile, first_block + STAGE_BLOCKS, thread + {{ read }}u * THREADS);
{% endfor %}
        for (var block = 0u; block < STAGE_BLOCKS; block++) {
{% for quad in range(thread_rows // 4) %}
{% set own = "%du + own_rows" % (quad * row_threads) %}
{% for word in range(8) %}
            let words_{{ quad }}_{{ word }} = staged_weights[(4u * block + {{ word // 2 }}u) * WEIGHT_STRIDE + {{ word % 2 }}u * QUADS + {{ own }}];
{% endfor %}
            let first_{{ quad }} = staged_factors[2u * block * QUADS + {{ own }}];
            let second_{{ quad }} = {{ "staged_factors[(2u * block + 1u) * QUADS + %s]" % own if has_two_parts else "vec4(0.0)" }};
{% for part in "xyzw" %}
            let row_{{ 4 * quad + loop.index0 }} = Block(
{% for half in (0, 4) %}
                vec4({% for word in range(half, half + 4) %}words_{{ quad }}_{{ word }}.{{ part }}, {% endfor %}),
{% endfor %}
                vec2(first_{{ quad }}.{{ part }}, second_{{ quad }}.{{ part }}),
            );
{% endfor %}
{% endfor %}
{% for token in range(thread_tokens) %}
            {
                let place = {{ token * token_threads }}u + own_tokens;
                let token = Block(
                    staged_x[2u * block * X_STRIDE + place],
                    staged_x[(2u * block + 1u) * X_STRIDE + place],
                    vec2(staged_x_factors[2u * block * TILE_TOKENS + place], staged_x_factors[(2u * block + 1u) * TILE_TOKENS + place]),
                );
{% for row in range(thread_rows) %}
{% set total = "totals[%d]" % (token * thread_rows + row) %}
                {{ total }} = mad(term(row_{{ row }}, token), token.factors.x, {{ total }});
{% endfor %}
            }
{% endfor %}
        }
        workgroupBarrier();
    }

{% for token in range(thread_tokens) %}
{% for row in range(0, thread_rows, 2) %}
{% set total = token * thread_rows + row %}
    finish_pair(
        tile,
        {{ token * token_threads }}u + own_tokens,
        4u * ({{ row // 4 * row_threads }}u + own_rows) + {{ row % 4 }}u,
        vec2(totals[{{ total }}], totals[{{ total + 1 }}]),
    );
{% endfor %}
{% endfor %}
}
