// The gated delta rule, token by token. A channel is one column of one head's state. Each thread finds the
// lengths of the query and key for itself, so none waits for another.
{% include "fragments/scan.wgsl" %}
{% set quads = key_dim // 4 %}
{% macro save(slot) %}
{% for quad in range(quads) %}
    memory[({{ slot }} * QUADS + {{ quad }}u) * CHANNELS + walk.channel] = kept_{{ quad }};
{% endfor %}
{% endmacro %}

const CHANNELS = {{ heads * value_dim }}u;
const QUADS = {{ quads }}u;
const KEY_QUADS = {{ key_heads }}u * QUADS;

// Queries, keys and values.
{{ binding() }} var<storage, read> x: array<vec4<f32>>;
// The projections that give each head's strength and step.
{{ binding() }} var<storage, read> controls: array<f32>;
// Each head's rate of decay, and the bias of its step.
{{ binding() }} var<storage, read> rates: array<vec2<f32>>;
// As [slot][quad of the key][channel].
{{ binding() }} var<storage, read_write> memory: array<vec4<f32>>;
{{ binding() }} var<storage, read_write> out: array<f32>;

// A driver's log is poor near 1, and errors in a slow decay add up. So log(1 + t) is the series of 2 atanh(z).
fn softplus(value: f32) -> f32 {
    let t = exp(-abs(value));
    let z = t / (2.0 + t);
    var series = 1.0 / 15.0;
{% for term in range(13, 0, -2) %}
    series = fma(series, z * z, 1.0 / {{ term }}.0);
{% endfor %}
    return fma(2.0 * z, series, max(value, 0.0));
}

fn total(parts: vec4<f32>) -> f32 {
    return add_dot(0.0, parts, vec4(1.0));
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let walk = find_walk(workgroup, thread);
    if walk.channel >= CHANNELS {
        return;
    }
    let head = walk.channel / {{ value_dim }}u;
    let source = walk.span.source_state * QUADS * CHANNELS + walk.channel;
{% for quad in range(quads) %}
    var kept_{{ quad }} = select(vec4(0.0), memory[source + {{ quad }}u * CHANNELS], walk.has_state);
{% endfor %}
    for (var token = walk.span.first_token; token < walk.span.first_token + walk.span.tokens; token++) {
        let row = token * {{ x_stride // 4 }}u;
        let query = row + head / {{ heads // key_heads }}u * QUADS;
        let key = query + KEY_QUADS;
        let control = token * {{ controls_stride }}u + head;
        let decay = exp(-rates[head].x * softplus(controls[control + {{ steps_start }}u] + rates[head].y));

        var recalled = vec4(0.0);
        var key_squares = vec4(0.0);
{% for quad in range(quads) %}
        kept_{{ quad }} *= decay;
        recalled = fma(x[key + {{ quad }}u], kept_{{ quad }}, recalled);
        key_squares = fma(x[key + {{ quad }}u], x[key + {{ quad }}u], key_squares);
{% endfor %}
        let key_scale = inverseSqrt(total(key_squares) + f32({{ eps }}));
        let missing = fma(-key_scale, total(recalled), x[row + 2u * KEY_QUADS + walk.channel / 4u][walk.channel % 4u]);
        let change = vec4(times_sigmoid(missing, controls[control + {{ controls_start }}u]) * key_scale);

        var answer = vec4(0.0);
        var query_squares = vec4(0.0);
{% for quad in range(quads) %}
        kept_{{ quad }} = fma(x[key + {{ quad }}u], change, kept_{{ quad }});
        answer = fma(x[query + {{ quad }}u], kept_{{ quad }}, answer);
        query_squares = fma(x[query + {{ quad }}u], x[query + {{ quad }}u], query_squares);
{% endfor %}
        let query_scale = inverseSqrt((total(query_squares) + f32({{ eps }})) * {{ key_dim }}.0);
        out[token * {{ out_stride }}u + walk.channel] = total(answer) * query_scale;
        if batch.tokens[token].state_copy != NOWHERE {
{{ save("batch.tokens[token].state_copy") }}
        }
    }
{{ save("walk.span.final_state") }}
}
