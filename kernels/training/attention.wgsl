// Attention among the tokens of each example, and its gradient, in stages that each compute the scores anew:
//   sums     the log-sum-exp of each query's scores
//   outputs  the result
//   queries  the gradient at the queries
//   keys     the gradient at the keys and values, from all the query heads that share them
// A workgroup owns 32 tokens of one head, as keys in the last stage and otherwise as queries, and goes through the
// tokens that they meet 32 at a time. A thread takes four of its own tokens and four of the others. So no two
// threads add to the same sum.
{% set owns_keys = stage == "keys" %}
{% set is_gradient = stage in ("queries", "keys") %}
{% set lane_quads = (head_dim // 4 + 7) // 8 %}
{% include "fragments/common.wgsl" %}

const QUADS = {{ head_dim // 4 }}u;
const HEADS = {{ heads }}u;
const KV_HEADS = {{ kv_heads }}u;
const GROUP = HEADS / KV_HEADS;
const OWNED_HEADS = {{ "KV_HEADS" if owns_keys else "HEADS" }};
const SCALE = f32({{ scale }});
const TILE = 32u;
// The threads of a team own the same four tokens.
const LANES = 8u;
const FOUR = vec4(0u, 1u, 2u, 3u);

struct Statistics {
    log_sum: f32,
    mean_slope: f32,  // dy . y, which the stage of queries leaves for that of keys
}

{{ binding() }} var<storage, read> window: u32;
{{ binding() }} var<storage, read_write> statistics: array<Statistics>;
{% if stage != "sums" %}
{{ binding() }} var<storage, read_write> out: array<vec4<f32>>;
{% endif %}

// A column for each token.
{% macro readable(name, stride) %}
{{ binding() }} var<storage, read> {{ name }}: array<vec4<f32>>;

fn {{ name }}_quads(tokens: vec4<u32>, head: u32, quad: u32) -> mat4x4<f32> {
    let at = min(tokens, vec4(batch.token_count - 1u)) * {{ stride // 4 }}u + head * QUADS + min(quad, QUADS - 1u);
    return mat4x4({{ name }}[at.x], {{ name }}[at.y], {{ name }}[at.z], {{ name }}[at.w]);
}
{% endmacro %}
{{ readable("x", x_stride) }}
{% if is_gradient %}
{{ readable("dy", dy_stride) }}
{% endif %}
{% if stage == "queries" %}
{{ readable("y", y_stride) }}
{% endif %}

// Each thread's 4 x 4 block, as [block][column][thread].
var<workgroup> blocks: array<vec4<f32>, {{ 512 if owns_keys else 256 }}>;

fn share(block: u32, thread: u32, values: mat4x4<f32>) {
{% for column in range(4) %}
    blocks[block * 256u + {{ 64 * column }}u + thread] = values[{{ column }}];
{% endfor %}
}

fn shared_by(block: u32, thread: u32) -> mat4x4<f32> {
    let at = block * 256u + thread;
    return mat4x4(blocks[at], blocks[at + 64u], blocks[at + 128u], blocks[at + 192u]);
}

// How many keys the query sees. A token past the batch's end sees none.
fn reach(query: u32) -> u32 {
    return select(0u, min(batch.tokens[min(query, batch.token_count - 1u)].position + 1u, window), query < batch.token_count);
}

// The age of a future key wraps round to a huge one.
fn sees(queries: vec4<u32>, key: u32) -> vec4<bool> {
    return queries - key < vec4(reach(queries.x), reach(queries.y), reach(queries.z), reach(queries.w));
}

// These matrices have a column for each key, and a row for each query.
fn scores_of(queries: vec4<u32>, keys: vec4<u32>, head: u32) -> mat4x4<f32> {
    var scores = mat4x4<f32>();
    for (var quad = 0u; quad < QUADS; quad++) {
        scores += transpose(x_quads(queries, head, quad)) * x_quads(keys, HEADS + head / GROUP, quad);
    }
    scores *= SCALE;
{% for key in range(4 if cap else 0) %}
    scores[{{ key }}] = vec4({% for part in "xyzw" %}soft_cap(scores[{{ key }}].{{ part }}, f32({{ cap }}), f32({{ 2 / cap }})), {% endfor %});
{% endfor %}
    return scores;
}

{% macro of_queries(field) -%}
vec4({% for part in "xyzw" %}statistics[min(queries.{{ part }}, batch.token_count - 1u) * HEADS + head].{{ field }}, {% endfor %})
{%- endmacro %}
fn weights_of(scores: mat4x4<f32>, queries: vec4<u32>, keys: vec4<u32>, head: u32) -> mat4x4<f32> {
    let log_sums = {{ of_queries("log_sum") }};
    return mat4x4(
{% for key in range(4) %}
        select(vec4(0.0), exp(min(scores[{{ key }}] - log_sums, vec4(1.0))), sees(queries, keys[{{ key }}])),
{% endfor %}
    );
}
{% if is_gradient %}

// The gradient at the dot products of queries and keys.
fn slopes_of(
    scores: mat4x4<f32>, weights: mat4x4<f32>, mean_slopes: vec4<f32>, queries: vec4<u32>, keys: vec4<u32>, head: u32,
) -> mat4x4<f32> {
    var slopes = mat4x4<f32>();
    for (var quad = 0u; quad < QUADS; quad++) {
        slopes += transpose(dy_quads(queries, head, quad)) * x_quads(keys, HEADS + KV_HEADS + head / GROUP, quad);
    }
{% for key in range(4) %}
    slopes[{{ key }}] = (slopes[{{ key }}] - mean_slopes) * weights[{{ key }}] * SCALE;
{% if cap %}
    slopes[{{ key }}] *= vec4({% for part in "xyzw" %}soft_cap_slope(scores[{{ key }}].{{ part }}, f32({{ cap }})), {% endfor %});
{% endif %}
{% endfor %}
    return slopes;
}
{% endif %}
{% if stage != "sums" %}

fn store(tokens: vec4<u32>, head: u32, quad: u32, sums: mat4x4<f32>) {
{% for token in range(4) %}
    if tokens[{{ token }}] < batch.token_count && quad < QUADS {
        out[tokens[{{ token }}] * {{ out_stride // 4 }}u + head * QUADS + quad] = sums[{{ token }}];
    }
{% endfor %}
}
{% endif %}

@compute @workgroup_size(64)
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let lane = thread % LANES;
    let own_head = group_index(workgroup) % OWNED_HEADS;
    let first = group_index(workgroup) / OWNED_HEADS * TILE;
    if first >= batch.token_count {
        return;
    }
    let last = min(first + TILE, batch.token_count) - 1u;
    let own = first + thread / LANES * 4u + FOUR;
{% if owns_keys %}
    let span = batch.spans[batch.tokens[last].sequence];
    let met = vec2(first, min(span.first_token + span.tokens, last + window));
    let heads = vec2(own_head, own_head + 1u) * GROUP;
{% else %}
    let met = vec2(first + 1u - reach(first), last + 1u);
    let heads = vec2(own_head, own_head + 1u);
{% endif %}
{% if stage == "sums" %}
    var peak = vec4(LOWEST);
    var sum = vec4(0.0);
{% else %}
    var sums: array<mat4x4<f32>, {{ lane_quads * (2 if owns_keys else 1) }}>;
{% endif %}
{% if stage == "queries" %}
    var mean_slopes = vec4(0.0);
    for (var quad = 0u; quad < QUADS; quad++) {
        let slopes = dy_quads(own, own_head, quad);
        let results = y_quads(own, own_head, quad);
        mean_slopes += vec4({% for token in range(4) %}dot(slopes[{{ token }}], results[{{ token }}]), {% endfor %});
    }
    if lane < 4u && own[lane % 4u] <= last {
        statistics[own[lane] * HEADS + own_head].mean_slope = mean_slopes[lane];
    }
{% endif %}

    for (var head = heads.x; head < heads.y; head++) {
        for (var block = met.x; block < met.y; block += TILE) {
            let {{ "keys" if owns_keys else "queries" }} = own;
            let {{ "queries" if owns_keys else "keys" }} = block + 4u * lane + FOUR;
            let scores = scores_of(queries, keys, head);
{% if stage == "sums" %}
{% for key in range(4) %}
            let seen_{{ key }} = sees(queries, keys[{{ key }}]);
            let peak_{{ key }} = select(peak, max(peak, scores[{{ key }}]), seen_{{ key }});
            sum = select(sum, fma(sum, falloff(peak, peak_{{ key }}), falloff(scores[{{ key }}], peak_{{ key }})), seen_{{ key }});
            peak = peak_{{ key }};
{% endfor %}
{% else %}
            let weights = weights_of(scores, queries, keys, head);
            workgroupBarrier();
{% if stage == "outputs" %}
            share(0u, thread, transpose(weights));
{% elif stage == "queries" %}
            share(0u, thread, transpose(slopes_of(scores, weights, mean_slopes, queries, keys, head)));
{% else %}
            share(0u, thread, slopes_of(scores, weights, {{ of_queries("mean_slope") }}, queries, keys, head));
            share(1u, thread, weights);
{% endif %}
            workgroupBarrier();
{% set summed_head = {"outputs": "HEADS + KV_HEADS + head / GROUP", "queries": "HEADS + head / GROUP", "keys": "head"}[stage] %}
            for (var other = 0u; other < LANES; other++) {
                let others = block + 4u * other + FOUR;
                let teammate = thread - lane + other;
{% for part in range(lane_quads) %}
                sums[{{ part }}] += x_quads(others, {{ summed_head }}, {{ 8 * part }}u + lane) * shared_by(0u, teammate);
{% if owns_keys %}
                sums[{{ lane_quads + part }}] += dy_quads(others, head, {{ 8 * part }}u + lane) * shared_by(1u, teammate);
{% endif %}
{% endfor %}
            }
{% endif %}
        }
    }

{% if stage == "sums" %}
    share(0u, thread, mat4x4(peak, sum, vec4(0.0), vec4(0.0)));
    workgroupBarrier();
    for (var other = 1u; other < LANES; other++) {
        let theirs = shared_by(0u, thread - lane + (lane + other) % LANES);
        let higher = max(peak, theirs[0]);
        sum = sum * falloff(peak, higher) + theirs[1] * falloff(theirs[0], higher);
        peak = higher;
    }
    if lane < 4u && own[lane % 4u] <= last {
        statistics[own[lane] * HEADS + own_head].log_sum = peak[lane] + log(sum[lane]);
    }
{% else %}
{% for part in range(lane_quads) %}
    store(own, {{ "HEADS + " if owns_keys }}own_head, {{ 8 * part }}u + lane, sums[{{ part }}]);
{% if owns_keys %}
    store(own, HEADS + KV_HEADS + own_head, {{ 8 * part }}u + lane, sums[{{ lane_quads + part }}]);
{% endif %}
{% endfor %}
{% endif %}
}

fn falloff(score: vec4<f32>, peak: vec4<f32>) -> vec4<f32> {
    return exp(clamp(score - peak, vec4(-200.0), vec4(0.0)));
}
