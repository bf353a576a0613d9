// The norms of query and key heads and RoPE, or their gradient. Value heads pass through. A thread takes one head.
{% set source = "dy" if is_gradient else "x" %}
{% set columns = head_dim %}
{% include "fragments/common.wgsl" %}

const COLUMNS = {{ head_dim }}u;
const PAIRS = {{ rope_pairs }}u;
const QUERY_HEADS = {{ heads }}u;
const ROTATED_HEADS = {{ heads + kv_heads }}u;
const ALL_HEADS = {{ heads + 2 * kv_heads }}u;

{{ binding() }} var<storage, read> x: array<f32>;
{% if is_gradient %}
{{ binding() }} var<storage, read> dy: array<f32>;
{% endif %}
{{ binding() }} var<storage, read> rope_table: array<vec2<f32>>;
{{ binding() }} var<storage, read_write> out: array<f32>;
{% if eps is not none %}
{{ binding() }} var<storage, read> gains: array<f32>;
{% include "fragments/norm.wgsl" %}
{% endif %}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(workgroup) * {{ threads }}u + thread;
    let token = index / ALL_HEADS;
    let head = index % ALL_HEADS;
    if token >= batch.token_count {
        return;
    }
    let start = token * {{ out_stride }}u + head * COLUMNS;
    for (var at = start; at < start + COLUMNS; at++) {
        out[at] = {{ source }}[at];
    }
    if head >= ROTATED_HEADS {
        return;
    }
{% if eps is not none %}
    let first_gain = select(0u, COLUMNS, head >= QUERY_HEADS);
    var squares = 0.0;
    for (var at = start; at < start + COLUMNS; at++) {
        squares = fma(x[at], x[at], squares);
    }
    let scale = inverse_rms(squares);
{% endif %}
{% if eps is not none and not is_gradient %}
    for (var column = 0u; column < COLUMNS; column++) {
        out[start + column] *= scale * gains[first_gain + column];
    }
{% endif %}
    for (var pair = 0u; pair < PAIRS; pair++) {
        let cos_sin = rope_table[batch.tokens[token].position * PAIRS + pair] * vec2(1.0, {{ "-1.0" if is_gradient else "1.0" }});
        let values = vec2(out[start + pair], out[start + PAIRS + pair]);
        out[start + pair] = values.x * cos_sin.x - values.y * cos_sin.y;
        out[start + PAIRS + pair] = values.y * cos_sin.x + values.x * cos_sin.y;
    }
{% if eps is not none and is_gradient %}
    var along = 0.0;
    for (var column = 0u; column < COLUMNS; column++) {
        out[start + column] *= gains[first_gain + column];
        along = fma(out[start + column], x[start + column], along);
    }
    let pull = along / f32(COLUMNS) * scale * scale;
    for (var at = start; at < start + COLUMNS; at++) {
        out[at] = (out[at] - x[at] * pull) * scale;
    }
{% endif %}
}
