// Matrix multiplication for a few tokens, which is bound by reading the weights. A workgroup takes a few tokens, and
// each of its teams a few rows. A team's threads take a lane each, in as many passes as that needs.
{% set threads = teams * team_threads %}
{% include "fragments/matmul.wgsl" %}
{% from "fragments/rows.wgsl" import load_rows with context %}
{% if has_norm %}
{% include "fragments/fused_norm.wgsl" %}
{% endif %}
{% set team_rows = tile_rows // teams %}
{% set lanes = arithmetic.lanes(columns) %}
{% set chunks = (columns + 7) // 8 %}
{% set has_passes = team_threads < lanes %}

const TEAM_THREADS = {{ team_threads }}u;

{% with name = "partials", count = team_threads, sums = tile_tokens * tile_rows %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

// As [token][row].
var<workgroup> totals: array<f32, {{ tile_tokens * tile_rows }}>;

{% macro multiply(first_chunk, is_first) %}
        {
            // All of these weights are asked for before any is used.
{% for read in range(unroll) %}
            let chunk_{{ read }} = {{ first_chunk }} + {{ read }}u * LANES + lane;
{{ load_rows("stored_%d" % read, team_rows, "tile.first_row + own_row", "chunk_%d" % read) }}
{% endfor %}
            if {{ is_first }} {
{% if tiling == "dense" %}
                await_inputs();
{% endif %}
{% if has_norm %}
                scale = norm_scale(thread, x_row_0);
{% endif %}
            }
{% for read in range(unroll) %}
            {{ "if chunk_%d < CHUNKS " % read if chunks % (unroll * lanes) }}{
{% for row in range(team_rows) %}
                let row_{{ row }} = decode(stored_{{ read }}_{{ row }});
{% endfor %}
{% for token in range(tile_tokens) %}
{% set x = "load_x(x_row_%d, chunk_%d)" % (token, read) %}
                let x_{{ token }} = {{ "normed(%s, scale, chunk_%d)" % (x, read) if has_norm else x }};
{% for row in range(team_rows) %}
                sum_{{ token }}_{{ row }} = add_chunk_dot(sum_{{ token }}_{{ row }}, row_{{ row }}, x_{{ token }});
{% endfor %}
{% endfor %}
            }
{% endfor %}
        }
{% endmacro %}
@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row >= ROWS {
        return;
    }
    let own_row = thread / TEAM_THREADS * {{ team_rows }}u;
{% for token in range(tile_tokens) %}
    let x_row_{{ token }} = x_row(tile, {{ token }}u);
{% endfor %}
{% if has_norm %}
    var scale = 0.0;
{% endif %}

    var first_lane = 0u;
    {{ "loop " if has_passes }}{
        let lane = first_lane + thread % TEAM_THREADS;
{% for token in range(tile_tokens) %}
{% for row in range(team_rows) %}
        var sum_{{ token }}_{{ row }} = zero();
{% endfor %}
{% endfor %}
{% if chunks <= unroll * lanes %}
{{ multiply("0u", "first_lane == 0u") }}
{% else %}
        for (var first_chunk = 0u; first_chunk < CHUNKS; first_chunk += {{ unroll }}u * LANES)
{{ multiply("first_chunk", "first_lane + first_chunk == 0u") }}
{% endif %}
{% for token in range(tile_tokens) %}
{% for row in range(team_rows) %}
{% set sum = "sum_%d_%d" % (token, row) %}
        keep_partials(thread % TEAM_THREADS, {{ token * tile_rows + row }}u + own_row, {{ "select(0.0, %s, lane < LANES)" % sum if lanes % team_threads else sum }});
{% endfor %}
{% endfor %}
        workgroupBarrier();
        for (var sum = thread; sum < {{ tile_tokens * tile_rows }}u; sum += {{ threads }}u) {
            totals[sum] = add_partials(select(totals[sum], zero(), first_lane == 0u), sum);
        }
        workgroupBarrier();
{% if has_passes %}
        first_lane += TEAM_THREADS;
        if first_lane >= LANES {
            break;
        }
{% endif %}
    }

    for (var even = 2u * thread; even < {{ tile_tokens * tile_rows }}u; even += {{ 2 * threads }}u) {
        finish_pair(tile, even / TILE_ROWS, even % TILE_ROWS, vec2(totals[even], totals[even + 1u]));
    }
}
