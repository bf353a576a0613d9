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
        let decay = exponential(-times(rates[head].x, softplus(plus(controls[control + {{ steps_start }}u], rates[head].y))));

        var recalled = vec4(zero());
        var key_squares = vec4(zero());
{% for quad in range(quads) %}
        kept_{{ quad }} = times4(kept_{{ quad }}, vec4(decay));
        recalled = mad4(x[key + {{ quad }}u], kept_{{ quad }}, recalled);
        key_squares = mad4(x[key + {{ quad }}u], x[key + {{ quad }}u], key_squares);
{% endfor %}
        let key_scale = inverse_root(plus(total(key_squares), f32({{ eps }})));
        let missing = pinned(mad(-key_scale, total(recalled), x[row + 2u * KEY_QUADS + walk.channel / 4u][walk.channel % 4u]));
        let change = vec4(times(times(missing, times_sigmoid(1.0, controls[control + {{ controls_start }}u])), key_scale));

        var answer = vec4(zero());
        var query_squares = vec4(zero());
{% for quad in range(quads) %}
        kept_{{ quad }} = mad4(x[key + {{ quad }}u], change, kept_{{ quad }});
        answer = mad4(x[query + {{ quad }}u], kept_{{ quad }}, answer);
        query_squares = mad4(x[query + {{ quad }}u], x[query + {{ quad }}u], query_squares);
{% endfor %}
        let query_scale = inverse_root(times(plus(total(query_squares), f32({{ eps }})), {{ key_dim }}.0));
        out[token * {{ out_stride }}u + walk.channel] = times(total(answer), query_scale);
        if batch.tokens[token].state_copy != NOWHERE {
{{ save("batch.tokens[token].state_copy") }}
        }
    }
{{ save("walk.span.final_state") }}
}
