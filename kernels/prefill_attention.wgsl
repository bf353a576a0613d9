// Attention for prompt tokens. A workgroup takes one head and a tile of one sequence's tokens, and keeps an
// online softmax over blocks of keys that start at multiples of BLOCK_KEYS. A block of which a token
// sees nothing changes none of its bits, as long as the values are finite, so its place in a tile does not matter.
// With two tiers, it goes through the blocks of the cold one and then through those of the hot one.
//
// A thread has four tokens, one in each component of a vec4. It scores them against four keys of a block,
// and sums a few quads of the values for them.
{% include "fragments/attention.wgsl" %}
{% include "fragments/attention_output.wgsl" %}
{% set quads = head_dim // 4 %}
{% set lanes = block_keys // 4 %}
{% set teams = tile_tokens // 4 %}
{% set lane_quads = (quads + lanes - 1) // lanes %}

const BLOCK_KEYS = {{ block_keys }}u;
// The threads of a team have the same four tokens.
const LANES = {{ lanes }}u;
const TEAM_STRIDE = BLOCK_KEYS + 1u;

var<workgroup> key_starts: array<u32, {{ block_keys }}>;
var<workgroup> lane_peaks: array<vec4<f32>, {{ teams * lanes }}>;
var<workgroup> weights: array<vec4<f32>, {{ teams * (block_keys + 1) }}>;

// The ages of the keys that a query reads from a tier: the least, and one past the greatest.
fn ages(is_cold: bool) -> vec2<u32> {
{% if hot_window %}
    if !is_cold {
        return vec2(0u, {{ hot_window }}u);
    }
{% endif %}
    return vec2({{ hot_window or 0 }}u, {{ window or 2 ** 30 }}u);
}

fn sees(positions: vec4<u32>, key: u32, is_cold: bool) -> vec4<bool> {
    // The age of a future key wraps round to a huge one.
    return positions - key - ages(is_cold).x < vec4(ages(is_cold).y - ages(is_cold).x);
}

// The first key that any of these queries reads from a tier, and one past the last.
fn keys_seen(first: u32, last: u32, is_cold: bool) -> vec2<u32> {
    let ends = vec2(first, last) + 1u;
    return ends - min(ends, ages(is_cold).yx);
}

fn block_count(keys: vec2<u32>) -> u32 {
    return (keys.y + BLOCK_KEYS - 1u) / BLOCK_KEYS - keys.x / BLOCK_KEYS;
}

@compute @workgroup_size({{ teams * lanes }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let head = group_index(workgroup) % HEADS;
    let tiles_after = group_index(workgroup) / HEADS;
    if tiles_after >= batch.query_tile_count {
        return;
    }
    // Late tiles have the most keys, so they start first.
    let tile = batch.query_tiles[batch.query_tile_count - 1u - tiles_after];
    let sequence = batch.tokens[tile.first_token].sequence;
    let first_position = batch.tokens[tile.first_token].position;
    let last_position = first_position + tile.tokens - 1u;
    let team = thread / LANES;
    let lane = thread % LANES;
    let members = vec4(0u, 1u, 2u, 3u) + 4u * team;
    let present = min(members, vec4(tile.tokens - 1u));
    let positions = first_position + present;
{% for member in range(4) %}
    let query_{{ member }} = query_start(tile.first_token + present[{{ member }}], head);
{% endfor %}

    var peak = vec4(LOWEST);
    var weight_sum = vec4(0.0);
    var value_sums: array<vec4<f32>, {{ 4 * lane_quads }}>;
    let cold_blocks = {{ "block_count(keys_seen(first_position, last_position, true))" if hot_window else "0u" }};
    let blocks = cold_blocks + block_count(keys_seen(first_position, last_position, false));
    for (var index = 0u; index < blocks; index++) {
        let is_cold = index < cold_blocks;
        let seen = keys_seen(first_position, last_position, is_cold);
        let block = (seen.x / BLOCK_KEYS + select(index - cold_blocks, index, is_cold)) * BLOCK_KEYS;
        // Keys that no token of the tile sees may be unwritten or freed, so the nearest other is read in their place.
{% for key in range(4) %}
        let position_{{ key }} = block + {{ key }}u * LANES + lane;
        let start_{{ key }} = key_start(sequence, clamp(position_{{ key }}, seen.x, seen.y - 1u), head, is_cold);
{% endfor %}
        var scores = array<vec4<f32>, 4>();
        for (var quad = 0u; quad < QUADS; quad += {{ 1 if quads % 2 else 2 }}u) {
{% for offset in range(1 if quads % 2 else 2) %}
            {
{% for member in range(4) %}
                let q_{{ member }} = queries[query_{{ member }} + quad + {{ offset }}u];
{% endfor %}
{% for key in range(4) %}
                let key_{{ key }} = load_key(start_{{ key }}, quad + {{ offset }}u);
                scores[{{ key }}] = vec4(
{% for member in range(4) %}
                    add_dot(scores[{{ key }}][{{ member }}], q_{{ member }}, key_{{ key }}),
{% endfor %}
                );
{% endfor %}
            }
{% endfor %}
        }
        var lane_peak = vec4(LOWEST);
{% for key in range(4) %}
        scores[{{ key }}] = vec4({% for part in "xyzw" %}capped(scores[{{ key }}].{{ part }}), {% endfor %});
        let visible_{{ key }} = sees(positions, position_{{ key }}, is_cold);
        lane_peak = select(lane_peak, max(lane_peak, scores[{{ key }}]), visible_{{ key }});
{% endfor %}
        lane_peaks[thread] = lane_peak;
        workgroupBarrier();

        let old_peak = peak;
{% for other in range(lanes) %}
        peak = max(peak, lane_peaks[team * LANES + {{ other }}u]);
{% endfor %}
{% for key in range(4) %}
        let weight_{{ key }} = select(vec4(0.0), exp((scores[{{ key }}] - peak) * SCALE), visible_{{ key }});
        weights[team * TEAM_STRIDE + {{ key }}u * LANES + lane] = weight_{{ key }};
        if team == 0u { key_starts[{{ key }}u * LANES + lane] = start_{{ key }}; }
{% endfor %}
        let shrink = select(exp(max((old_peak - peak) * SCALE, vec4(-200.0))), vec4(1.0), old_peak == peak);
        workgroupBarrier();

        weight_sum *= shrink;
{% for sum in range(4 * lane_quads) %}
        value_sums[{{ sum }}] *= shrink[{{ sum % 4 }}];
{% endfor %}
        for (var key = 0u; key < BLOCK_KEYS; key += 4u) {
{% for offset in range(4) %}
            {
                let weight = weights[team * TEAM_STRIDE + key + {{ offset }}u];
                let start = key_starts[key + {{ offset }}u];
                weight_sum += weight;
{% for own in range(lane_quads) %}
                let value_{{ own }} = load_value(start, min({{ own }}u * LANES + lane, QUADS - 1u));
{% for member in range(4) %}
{% set sum = "value_sums[%d]" % (4 * own + member) %}
                {{ sum }} = fma(vec4(weight[{{ member }}]), value_{{ own }}, {{ sum }});
{% endfor %}
{% endfor %}
            }
{% endfor %}
        }
    }

{% for own in range(lane_quads) %}
{% for member in range(4) %}
    if members[{{ member }}] < tile.tokens && {{ own }}u * LANES + lane < QUADS {
        finish_quad(
            tile.first_token + members[{{ member }}],
            head,
            {{ own }}u * LANES + lane,
            value_sums[{{ 4 * own + member }}],
            weight_sum[{{ member }}],
            peak[{{ member }}] * SCALE,
        );
    }
{% endfor %}
{% endfor %}
}
