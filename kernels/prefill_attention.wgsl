// Attention for runs of tokens. A workgroup takes one head and a tile of one sequence's tokens, block by block.
// A key that a token does not see adds an exact zero, as long as the values are finite, so the tile does not matter.
// With two tiers, a block is read from the cold one and then from the hot one, which is the order of their positions.
//
// A thread has four tokens, one in each component of a vec4. It scores them against a few keys of a block,
// and sums a few quads of the values for them.
{% include "fragments/attention.wgsl" %}
{% include "fragments/attention_output.wgsl" %}
{% set quads = head_dim // 4 %}
{% set block_keys = arithmetic.BLOCK_KEYS %}
{% set teams = tile_tokens // 4 %}
{% set lane_quads = (quads + lanes - 1) // lanes %}

// The threads of a team have the same four tokens.
const LANES = {{ lanes }}u;
const TEAM_STRIDE = BLOCK_KEYS + 1u;
const TIERS = {{ 2 if hot_window else 1 }}u;

var<workgroup> key_starts: array<u32, {{ block_keys * (2 if hot_window else 1) }}>;
var<workgroup> lane_peaks: array<vec4<f32>, {{ teams * lanes }}>;
// Scores at first, then weights.
var<workgroup> weights: array<vec4<f32>, {{ teams * (block_keys + 1) }}>;

fn is_cold(tier: u32) -> bool {
    return tier + 1u < TIERS;
}

// The ages of the keys that a query reads from a tier: the least, and one past the greatest.
fn ages(tier: u32) -> vec2<u32> {
{% if hot_window %}
    if !is_cold(tier) {
        return vec2(0u, {{ hot_window }}u);
    }
{% endif %}
    return vec2({{ hot_window or 0 }}u, {{ window or 2 ** 30 }}u);
}

fn sees(positions: vec4<u32>, key: u32, tier: u32) -> vec4<bool> {
    // The age of a future key wraps round to a huge one.
    return positions - key - ages(tier).x < vec4(ages(tier).y - ages(tier).x);
}

// The first key of the block that any of these queries reads from a tier, and one past the last.
fn keys_seen(first: u32, last: u32, tier: u32, block: u32) -> vec2<u32> {
    let ends = vec2(first, last) + 1u;
    return clamp(ends - min(ends, ages(tier).yx), vec2(block), vec2(block + BLOCK_KEYS));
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

    var peak = vec4(first_peak_and_weight(head).x);
    var weight_sum = vec4(first_peak_and_weight(head).y);
    var value_sums = array({% for _ in range(4 * lane_quads) %}vec4(zero()), {% endfor %});
    for (var block = first_visible(first_position) / BLOCK_KEYS * BLOCK_KEYS; block <= last_position; block += BLOCK_KEYS) {
        var lane_peak = vec4(LOWEST);
        for (var key = lane; key < BLOCK_KEYS; key += LANES) {
            weights[team * TEAM_STRIDE + key] = vec4(LOWEST);
        }
        for (var tier = 0u; tier < TIERS; tier++) {
            let seen = keys_seen(first_position, last_position, tier, block);
            for (var first = lane; seen.x < seen.y && first < BLOCK_KEYS; first += 4u * LANES) {
                // Keys that no token of the tile sees may be unwritten or freed, so the nearest other is read in their place.
{% for key in range(4) %}
                let key_{{ key }} = first + {{ key }}u * LANES;
                let start_{{ key }} = key_start(sequence, clamp(block + key_{{ key }}, seen.x, seen.y - 1u), head, is_cold(tier));
{% endfor %}
                var dots = array(vec4(zero()), vec4(zero()), vec4(zero()), vec4(zero()));
                for (var quad = 0u; quad < QUADS; quad += {{ 1 if quads % 2 else 2 }}u) {
{% for offset in range(1 if quads % 2 else 2) %}
                    {
{% for member in range(4) %}
                        let q_{{ member }} = queries[query_{{ member }} + quad + {{ offset }}u];
{% endfor %}
{% for key in range(4) %}
                        let k_{{ key }} = load_key(start_{{ key }}, quad + {{ offset }}u);
                        dots[{{ key }}] = vec4(
{% for member in range(4) %}
                            add_dot(dots[{{ key }}][{{ member }}], q_{{ member }}, k_{{ key }}),
{% endfor %}
                        );
{% endfor %}
                    }
{% endfor %}
                }
{% for key in range(4) %}
                {
                    let place = team * TEAM_STRIDE + key_{{ key }};
                    let found = vec4({% for part in "xyzw" %}score_of(dots[{{ key }}].{{ part }}), {% endfor %});
                    let scores = select({{ "weights[place]" if hot_window else "vec4(LOWEST)" }}, found, sees(positions, block + key_{{ key }}, tier));
                    weights[place] = scores;
                    lane_peak = max(lane_peak, scores);
                    if team == 0u { key_starts[tier * BLOCK_KEYS + key_{{ key }}] = start_{{ key }}; }
                }
{% endfor %}
            }
        }
        lane_peaks[thread] = lane_peak;
        workgroupBarrier();

{% for other in range(lanes) %}
        lane_peak = max(lane_peak, lane_peaks[team * LANES + {{ other }}u]);
{% endfor %}
        let block_peak = ceil(lane_peak);
        // A token that sees none of the block must give its keys no weight.
        let offset = select(-block_peak, vec4(0.0), block_peak == vec4(LOWEST));
        for (var key = lane; key < BLOCK_KEYS; key += LANES) {
            let gaps = plus4(weights[team * TEAM_STRIDE + key], offset);
            weights[team * TEAM_STRIDE + key] = vec4({% for part in "xyzw" %}two_to_the(gaps.{{ part }}), {% endfor %});
        }
        workgroupBarrier();

        var block_weight = vec4(zero());
        var block_sums = array({% for _ in range(4 * lane_quads) %}vec4(zero()), {% endfor %});
        for (var tier = 0u; tier < TIERS; tier++) {
            let seen = keys_seen(first_position, last_position, tier, block);
            for (var key = (seen.x - block) / 4u * 4u; seen.x < seen.y && block + key < seen.y; key += 4u) {
{% for next in range(4) %}
                {
{% set weight = "weights[team * TEAM_STRIDE + key + %du]" % next %}
                    let weight = {{ "select(vec4(0.0), %s, sees(positions, block + key + %du, tier))" % (weight, next) if hot_window else weight }};
                    let start = key_starts[tier * BLOCK_KEYS + key + {{ next }}u];
                    block_weight = vec4({% for part in "xyzw" %}add_on(block_weight.{{ part }}, weight.{{ part }}), {% endfor %});
{% for own in range(lane_quads) %}
                    let value_{{ own }} = load_value(start, min({{ own }}u * LANES + lane, QUADS - 1u));
{% for member in range(4) %}
{% set sum = "block_sums[%d]" % (4 * own + member) %}
                    {{ sum }} = mad4(vec4(weight[{{ member }}]), value_{{ own }}, {{ sum }});
{% endfor %}
{% endfor %}
                }
{% endfor %}
            }
        }
{% for member in range(4) %}
        let shrink_{{ member }} = shrinks(peak[{{ member }}], block_peak[{{ member }}]);
        weight_sum[{{ member }}] = merged(weight_sum[{{ member }}], block_weight[{{ member }}], shrink_{{ member }});
{% for own in range(lane_quads) %}
{% set sum = 4 * own + member %}
        value_sums[{{ sum }}] = merged4(value_sums[{{ sum }}], block_sums[{{ sum }}], shrink_{{ member }});
{% endfor %}
{% endfor %}
        peak = max(peak, block_peak);
        workgroupBarrier();
    }

{% for own in range(lane_quads) %}
{% for member in range(4) %}
    if members[{{ member }}] < tile.tokens && {{ own }}u * LANES + lane < QUADS {
        let token = tile.first_token + members[{{ member }}];
        finish_quad(token, head, {{ own }}u * LANES + lane, value_sums[{{ 4 * own + member }}], weight_sum[{{ member }}]);
    }
{% endfor %}
{% endfor %}
}
