// Matrix multiplication in int8 for a few tokens. A workgroup takes a few tokens, and each of its teams a few rows.
// In each pass a team's threads compute the terms of a block each, and then one thread for each result chains them.
{% set threads = teams * team_threads %}
{% include "fragments/matmul.wgsl" %}
{% from "fragments/rows.wgsl" import load_rows with context %}
{% set team_rows = tile_rows // teams %}
{% set sums = tile_tokens * tile_rows %}

const TEAM_THREADS = {{ team_threads }}u;

// A result is numbered as [token][row]. The odd length avoids bank conflicts.
var<workgroup> terms: array<array<f32, {{ sums + 1 }}>, {{ team_threads }}>;
var<workgroup> scales: array<array<f32, {{ team_threads }}>, {{ tile_tokens }}>;
var<workgroup> totals: array<f32, {{ sums }}>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row >= ROWS {
        return;
    }
    let own_row = thread / TEAM_THREADS * {{ team_rows }}u;
    let place = thread % TEAM_THREADS;

    for (var first_block = 0u; first_block < BLOCKS; first_block += TEAM_THREADS) {
        let block = first_block + place;
{% for chunk in range(4) %}
{{ load_rows("stored_%d" % chunk, team_rows, "tile.first_row + own_row", "4u * block + %du" % chunk) }}
{% endfor %}
{% if tiling == "dense" %}
        if first_block == 0u {
            await_inputs();
        }
{% endif %}
{% for row in range(team_rows) %}
        let row_{{ row }} = Block(
            vec4(integers_of(stored_0_{{ row }}), integers_of(stored_1_{{ row }})),
            vec4(integers_of(stored_2_{{ row }}), integers_of(stored_3_{{ row }})),
            vec2(part_factor(stored_0_{{ row }}, false), part_factor(stored_2_{{ row }}, true)),
        );
{% endfor %}
{% for token in range(tile_tokens) %}
        {
            let source = x_row(tile, {{ token }}u);
            let token = Block(x_codes(source, 2u * block), x_codes(source, 2u * block + 1u), x_factors(source, block));
{% for row in range(team_rows) %}
            terms[place][{{ token * tile_rows + row }}u + own_row] = term(row_{{ row }}, token);
{% endfor %}
            if own_row == 0u {
                scales[{{ token }}][place] = token.factors.x;
            }
        }
{% endfor %}
        workgroupBarrier();
        for (var sum = thread; sum < {{ sums }}u; sum += {{ threads }}u) {
            var total = select(totals[sum], zero(), first_block == 0u);
{% set group = gcd(team_threads, 16) if team_threads > 32 else team_threads %}
            for (var first = 0u; first < TEAM_THREADS; first += {{ group }}u) {
{% for step in range(group) %}
                total = mad(terms[first + {{ step }}u][sum], scales[sum / TILE_ROWS][first + {{ step }}u], total);
{% endfor %}
            }
            totals[sum] = total;
        }
        workgroupBarrier();
    }

    for (var even = 2u * thread; even < {{ sums }}u; even += {{ 2 * threads }}u) {
        finish_pair(tile, even / TILE_ROWS, even % TILE_ROWS, vec2(totals[even], totals[even + 1u]));
    }
}
