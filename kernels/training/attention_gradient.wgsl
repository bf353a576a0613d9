// The gradient of attention among the tokens of each example, in two stages that each compute the scores anew:
//   queries  the gradient at the queries, and each one's Statistics
//   keys     the gradient at the keys and values, from all the query heads that share them
// A workgroup owns a tile of one head's tokens, and goes through the tokens that they meet a tile at a time.
// A thread has four of its own tokens, one in each component of a vec4. It scores them against four of the others,
// and then sums a few quads for them over all the others. A pair that does not meet adds an exact zero.
{% set owns_keys = stage == "keys" %}
{% set lane_quads = (head_dim + tile - 1) // tile %}
{% include "fragments/common.wgsl" %}
{% include "fragments/heads.wgsl" %}
{% include "fragments/scores.wgsl" %}

const KV_HEADS = {{ kv_heads }}u;
const GROUP = HEADS / KV_HEADS;
const OWNED_HEADS = {{ "KV_HEADS" if owns_keys else "HEADS" }};
const SCALE = f32({{ scale }});
const TILE = {{ tile }}u;
// The threads of a team own the same four tokens.
const LANES = TILE / 4u;
const TEAM_STRIDE = TILE + 1u;
const FOUR = vec4(0u, 1u, 2u, 3u);

struct Statistics {
    peak: f32,
    inverse_total: f32,
    mean_slope: f32,  // dy . y
}

{% for name in ("rotated", "values", "dy") + (() if owns_keys else ("y",)) %}
{{ binding() }} var<storage, read> {{ name }}: array<vec4<f32>>;
{% endfor %}
{{ binding() }} var<storage, {{ "read" if owns_keys else "read_write" }}> statistics: array<Statistics>;
{{ binding() }} var<storage, read_write> out: array<vec4<f32>>;

// As [team][other token].
var<workgroup> weights: array<vec4<f32>, {{ tile // 4 * (tile + 1) }}>;
var<workgroup> slopes: array<vec4<f32>, {{ tile // 4 * (tile + 1) }}>;

fn present(token: u32) -> u32 {
    return min(token, batch.token_count - 1u);
}

// All take a query head.
{% for name, array, stride, start in (
    ("query", "rotated", rotated_stride, "head * QUADS"),
    ("key", "rotated", rotated_stride, "(HEADS + head / GROUP) * QUADS"),
    ("value", "values", values_stride, "%du + head / GROUP * QUADS" % (values_start // 4)),
    ("dy", "dy", dy_stride, "head * QUADS"),
) %}
fn {{ name }}_quad(token: u32, head: u32, quad: u32) -> vec4<f32> {
    return {{ array }}[present(token) * {{ stride // 4 }}u + {{ start }} + quad];
}

{% endfor %}
// The oldest key that a query sees. Past the batch's end that is the next token, so it sees none.
fn first_key(query: u32) -> u32 {
    let position = batch.tokens[present(query)].position;
    return select(query + 1u, query - position + first_visible(position), query < batch.token_count);
}

fn meets(own: vec4<u32>, other: u32) -> vec4<bool> {
{% if owns_keys %}
    let first = first_key(other);
    return own - first < vec4(other + 1u - first);
{% else %}
    let first = vec4(first_key(own.x), first_key(own.y), first_key(own.z), first_key(own.w));
    return other - first < own + 1u - first;
{% endif %}
}

{% macro each(function, argument) -%}
vec4({% for part in "xyzw" %}{{ function }}({{ argument }}.{{ part }}), {% endfor %})
{%- endmacro %}
{# For each of the thread's others, its chains with the four own tokens. #}
{% macro chains(name, of_query, of_key) %}
            var {{ name }} = array(vec4(zero()), vec4(zero()), vec4(zero()), vec4(zero()));
            for (var quad = 0u; quad < QUADS; quad++) {
{% for member in range(4) %}
                let own_{{ member }} = {{ of_key if owns_keys else of_query }}_quad(own[{{ member }}], head, quad);
{% endfor %}
{% for other in range(4) %}
                let other_{{ other }} = {{ of_query if owns_keys else of_key }}_quad(others[{{ other }}], head, quad);
                {{ name }}[{{ other }}] = vec4(
{% for member in range(4) %}
                    add_dot({{ name }}[{{ other }}][{{ member }}], own_{{ member }}, other_{{ other }}),
{% endfor %}
                );
{% endfor %}
            }
{% endmacro %}
{% if cap %}
fn cap_slope(score: f32) -> f32 {
    return soft_cap_slope(score, f32({{ 1 / (cap * arithmetic.LOG2_E) }}));
}

{% endif %}
fn store(token: u32, head: u32, quad: u32, sums: vec4<f32>) {
    if token < batch.token_count && quad < QUADS {
        out[token * {{ out_stride // 4 }}u + head * QUADS + quad] = sums;
    }
}

@compute @workgroup_size({{ (tile // 4) ** 2 }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let own_head = group_index(workgroup) % OWNED_HEADS;
    let first = group_index(workgroup) / OWNED_HEADS * TILE;
    if first >= batch.token_count {
        return;
    }
    let last = present(first + TILE - 1u);
    let team = thread / LANES;
    let lane = thread % LANES;
    let own = first + 4u * team + FOUR;
{% for member in range(4) %}
{% for part in range(lane_quads) %}
    var sum_{{ member }}_{{ part }} = vec4(zero());
{% if owns_keys %}
    var value_sum_{{ member }}_{{ part }} = vec4(zero());
{% endif %}
{% endfor %}
{% endfor %}
{% if owns_keys %}

    for (var head = own_head * GROUP; head < (own_head + 1u) * GROUP; head++) {
        for (var block = first; first_key(block) <= last; block += TILE) {
{% else %}
    var total = vec4(zero());
    var peak = vec4(LOWEST);
    var mean_slope = vec4(zero());

    {
        let head = own_head;
        for (var quad = 0u; quad < QUADS; quad++) {
            mean_slope = vec4(
{% for part in "xyzw" %}
                add_dot(mean_slope.{{ part }}, dy_quad(own.{{ part }}, head, quad), y[present(own.{{ part }}) * {{ y_stride // 4 }}u + head * QUADS + quad]),
{% endfor %}
            );
        }
        mean_slope = pinned4(mean_slope);
        for (var block = first_key(first); block <= last; block += TILE) {
            let others = block + lane + FOUR * LANES;
{{ chains("products", "query", "key") }}
{% for other in range(4) %}
            peak = max(peak, select(vec4(LOWEST), {{ each("score_of", "products[%d]" % other) }}, meets(own, others[{{ other }}])));
{% endfor %}
        }
        weights[team * TEAM_STRIDE + lane] = peak;
        workgroupBarrier();
        for (var other = 0u; other < LANES; other++) {
            peak = max(peak, weights[team * TEAM_STRIDE + other]);
        }
        peak = ceil(peak);

        for (var block = first_key(first); block <= last; block += TILE) {
{% endif %}
            let others = block + lane + FOUR * LANES;
{{ chains("products", "query", "key") }}
{{ chains("weight_slopes", "dy", "value") }}
            workgroupBarrier();
{% for other in range(4) %}
            {
{% if owns_keys %}
                let found = statistics[present(others[{{ other }}]) * HEADS + head];
                let peak = vec4(found.peak);
                let mean_slope = vec4(found.mean_slope);
{% endif %}
                let scores = {{ each("score_of", "products[%d]" % other) }};
                let is_met = meets(own, others[{{ other }}]);
                let gaps = select(vec4(LOWEST), plus4(scores, -peak), is_met);
                var weight = {{ each("two_to_the", "gaps") }};
{% if owns_keys %}
                weight = times4(weight, vec4(found.inverse_total));
{% endif %}
                var slope = times4(weight, plus4(pinned4(weight_slopes[{{ other }}]), -mean_slope));
{% if cap %}
                slope = times4(slope, {{ each("cap_slope", "scores") }});
{% endif %}
                weights[team * TEAM_STRIDE + {{ other }}u * LANES + lane] = weight;
                slopes[team * TEAM_STRIDE + {{ other }}u * LANES + lane] = slope;
            }
{% endfor %}
            workgroupBarrier();
            for (var pair = 0u; pair < TILE; pair += 2u) {
{% for next in range(2) %}
                {
                    let other = pair + {{ next }}u;
                    let weight = weights[team * TEAM_STRIDE + other];
                    let slope = slopes[team * TEAM_STRIDE + other];
{% if not owns_keys %}
                    total = plus4(total, weight);
{% endif %}
{% for part in range(lane_quads) %}
                    let quad_{{ part }} = min({{ part }}u * LANES + lane, QUADS - 1u);
                    let met_{{ part }} = {{ "query" if owns_keys else "key" }}_quad(block + other, head, quad_{{ part }});
{% if owns_keys %}
                    let dy_{{ part }} = dy_quad(block + other, head, quad_{{ part }});
{% endif %}
{% for member in range(4) %}
{% set sum = "sum_%d_%d" % (member, part) %}
                    {{ sum }} = mad4(vec4(slope[{{ member }}]), met_{{ part }}, {{ sum }});
{% if owns_keys %}
                    value_{{ sum }} = mad4(vec4(weight[{{ member }}]), dy_{{ part }}, value_{{ sum }});
{% endif %}
{% endfor %}
{% endfor %}
                }
{% endfor %}
            }
        }
    }

{% for member in range(4) %}
{% if not owns_keys %}
    let inverse_{{ member }} = reciprocal(total[{{ member }}]);
    if lane == 0u && own[{{ member }}] <= last {
        statistics[own[{{ member }}] * HEADS + own_head] = Statistics(peak[{{ member }}], inverse_{{ member }}, mean_slope[{{ member }}]);
    }
{% endif %}
{% for part in range(lane_quads) %}
{% set sum, quad = "sum_%d_%d" % (member, part), "%du * LANES + lane" % part %}
{% if owns_keys %}
    store(own[{{ member }}], HEADS + own_head, {{ quad }}, times4({{ sum }}, vec4(SCALE)));
    store(own[{{ member }}], HEADS + KV_HEADS + own_head, {{ quad }}, value_{{ sum }});
{% else %}
    store(own[{{ member }}], own_head, {{ quad }}, times4({{ sum }}, vec4(times(inverse_{{ member }}, SCALE))));
{% endif %}
{% endfor %}
{% endfor %}
}
