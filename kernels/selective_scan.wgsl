// Mamba-2's recurrence, token by token. A channel is one column of one head's state.
{% include "fragments/scan.wgsl" %}
{% set quads = size // 4 %}
{% macro save(slot) %}
{% for quad in range(quads) %}
    memory[({{ slot }} * QUADS + {{ quad }}u) * CHANNELS + walk.channel] = kept_{{ quad }};
{% endfor %}
{% endmacro %}

const CHANNELS = {{ heads * head_dim }}u;
const QUADS = {{ quads }}u;

// The heads' inputs, then B and C.
{{ binding() }} var<storage, read> x: array<vec4<f32>>;
{{ binding() }} var<storage, read> steps: array<f32>;
// Each head's rate of decay, the bias of its step, and its skip.
{{ binding() }} var<storage, read> rates: array<vec4<f32>>;
// As [slot][quad of B][channel].
{{ binding() }} var<storage, read_write> memory: array<vec4<f32>>;
{{ binding() }} var<storage, read_write> out: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let walk = find_walk(workgroup, thread);
    if walk.channel >= CHANNELS {
        return;
    }
    let head = walk.channel / {{ head_dim }}u;
    let own = rates[head];
    let source = walk.span.source_state * QUADS * CHANNELS + walk.channel;
{% for quad in range(quads) %}
    var kept_{{ quad }} = select(vec4(0.0), memory[source + {{ quad }}u * CHANNELS], walk.has_state);
{% endfor %}
    for (var token = walk.span.first_token; token < walk.span.first_token + walk.span.tokens; token++) {
        let row = token * {{ x_stride // 4 }}u;
        let b = row + CHANNELS / 4u;
        let signal = x[row + walk.channel / 4u][walk.channel % 4u];
        let dt = softplus(plus(steps[token * {{ steps_stride }}u + {{ steps_start }}u + head], own.y));
        let decay = vec4(exponential(-times(own.x, dt)));
        let change = vec4(times(signal, dt));
        var answer = vec4(zero());
{% for quad in range(quads) %}
        kept_{{ quad }} = mad4(x[b + {{ quad }}u], change, times4(kept_{{ quad }}, decay));
        answer = mad4(x[b + {{ quads + quad }}u], kept_{{ quad }}, answer);
{% endfor %}
        out[token * {{ out_stride }}u + walk.channel] = plus(total(answer), times(signal, own.z));
        if batch.tokens[token].state_copy != NOWHERE {
{{ save("batch.tokens[token].state_copy") }}
        }
    }
{{ save("walk.span.final_state") }}
}
