// Matrix multiplication for decoding, which is bound by reading the weights. A workgroup takes a few rows and
// a few tokens. Lane i sums chunks i, i + LANES, ..., and the lanes' sums meet in a balanced tree of
// neighbours. That order is the same for every tile, unrolling, variant and subgroup size.
{% include "fragments/matmul.wgsl" %}
{% if has_norm %}
{% include "fragments/norm.wgsl" %}
{% endif %}
{% set token_sums = tile_rows + has_norm %}
{% set sum_count = tile_tokens * token_sums %}
{# WebGPU's subgroups have at least four threads. The odd stride avoids bank conflicts. #}
{% set most_partials = lanes // 4 if variant == "subgroup" else lanes %}
{% macro tree(first, count) -%}
{% if count == 1 %}partials[start + {{ first }}u]
{%- else %}({{ tree(first, count // 2) }} + {{ tree(first + count // 2, count // 2) }}){% endif %}
{%- endmacro %}

const LANES = {{ lanes }}u;
// A token has a sum for each row and, with a norm, one more of its squares.
const TOKEN_SUMS = {{ token_sums }}u;
const STRIDE = {{ most_partials + 1 }}u;

var<workgroup> partials: array<f32, {{ sum_count * (most_partials + 1) }}>;

fn keep_partial(sum: u32, partial: u32, value: f32) {
    if sum < {{ sum_count }}u {
        partials[sum * STRIDE + partial] = value;
    }
}

fn total(sum: u32, partial_count: u32) -> f32 {
    let start = sum * STRIDE;
    var result = partials[start];
{% for half in halvings(most_partials) | reverse %}
    if partial_count > {{ half }}u { result += {{ tree(half, half) }}; }
{% endfor %}
    return result;
}

@compute @workgroup_size({{ lanes }})
{% if variant == "subgroup" %}
fn main(
    workgroup: Workgroup,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) place_in_subgroup: u32,
) {
    // WGSL does not say which threads of a workgroup form a subgroup, so lanes are numbered by subgroup.
    let lane = subgroup * subgroup_size + place_in_subgroup;
{% else %}
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let lane = thread;
{% endif %}
    let tile = find_tile(group_index(workgroup));
    if tile.first_row >= ROWS {
        return;
    }
{% for token in range(tile_tokens) %}
    let x_row_{{ token }} = x_row(tile, {{ token }}u);
{% endfor %}

    var sums: array<f32, {{ sum_count }}>;
    for (var first_chunk = 0u; first_chunk < CHUNKS; first_chunk += {{ unroll }}u * LANES) {
        // All of a round's weights are asked for before any is used.
{% for read in range(unroll) %}
        let chunk_{{ read }} = first_chunk + {{ read }}u * LANES + lane;
{% for row in range(tile_rows) %}
        let stored_{{ read }}_{{ row }} = load_weights(tile.expert, tile.first_row + {{ row }}u, chunk_{{ read }});
{% endfor %}
{% endfor %}
{% for read in range(unroll) %}
        {{ "if chunk_%d < CHUNKS " % read if (columns + 7) // 8 % (unroll * lanes) }}{
{% for row in range(tile_rows) %}
            let row_{{ row }} = row_term(stored_{{ read }}_{{ row }});
{% endfor %}
{% if has_norm %}
            let gains = vectors.gain[chunk_{{ read }}];
{% endif %}
{% for token in range(tile_tokens) %}
            var x_{{ token }} = load_x(x_row_{{ token }}, chunk_{{ read }});
{% if has_norm %}
{% set squares = "sums[%d]" % (token * token_sums + tile_rows) %}
            {{ squares }} = add_chunk_dot({{ squares }}, x_{{ token }}, x_{{ token }});
            x_{{ token }} = with_gain(x_{{ token }}, gains);
{% endif %}
            let term_{{ token }} = token_term(x_{{ token }});
{% for row in range(tile_rows) %}
{% set sum = "sums[%d]" % (token * token_sums + row) %}
            {{ sum }} = add_terms({{ sum }}, row_{{ row }}, term_{{ token }});
{% endfor %}
{% endfor %}
        }
{% endfor %}
    }

    let lanes_per_partial = {{ "min(subgroup_size, LANES)" if variant == "subgroup" else "1u" }};
{% if variant == "subgroup" %}
    // Two lanes swap one of every two sums, and each finishes the one that it keeps. So every level halves the work.
{% for distance in halvings([lanes, 128] | min) | reverse %}
{% set left = (sum_count + distance - 1) // distance %}
    if lanes_per_partial > {{ distance }}u {
        let is_upper = (lane & {{ distance }}u) != 0u;
{% for kept in range((left + 1) // 2) %}
{% set even, odd = "sums[%d]" % (2 * kept), "sums[%d]" % ([2 * kept + 1, left - 1] | min) %}
        sums[{{ kept }}] = select({{ even }}, {{ odd }}, is_upper) + subgroupShuffleXor(select({{ odd }}, {{ even }}, is_upper), {{ distance }}u);
{% endfor %}
    }
{% endfor %}
{% endif %}
{% for kept in range((sum_count + 3) // 4 if variant == "subgroup" else sum_count) %}
    keep_partial({{ kept }}u * lanes_per_partial + lane % lanes_per_partial, lane / lanes_per_partial, sums[{{ kept }}]);
{% endfor %}
    workgroupBarrier();

    let partial_count = LANES / lanes_per_partial;
    for (var pair = lane; pair < TILE_TOKENS * TILE_ROWS / 2u; pair += LANES) {
        let token = 2u * pair / TILE_ROWS;
        let row = 2u * pair % TILE_ROWS;
        let first_sum = token * TOKEN_SUMS;
        let totals = vec2(total(first_sum + row, partial_count), total(first_sum + row + 1u, partial_count));
        let scale = {{ "inverse_rms(total(first_sum + TILE_ROWS, partial_count))" if has_norm else "1.0" }};
        finish_pair(tile, token, row, totals, scale);
    }
}
