// A short causal convolution of each channel over time: between two gates, or followed by SiLU.
{% include "fragments/scan.wgsl" %}
{% set ages = tap_count - 1 %}
{% macro save(slot) %}
{% for age in range(ages) %}
    history[({{ slot }} * {{ ages }}u + {{ age }}u) * CHANNELS + walk.channel] = input_{{ age }};
{% endfor %}
{% endmacro %}

const CHANNELS = {{ channels }}u;

{{ binding() }} var<storage, read> x: array<f32>;
// As [age][channel], oldest first, and then the biases.
{{ binding() }} var<storage, read> taps: array<f32>;
// The latest inputs, as [slot][age][channel].
{{ binding() }} var<storage, read_write> history: array<f32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let walk = find_walk(workgroup, thread);
    if walk.channel >= CHANNELS {
        return;
    }
    let source = walk.span.source_state * {{ ages }}u * CHANNELS + walk.channel;
{% for age in range(ages) %}
    var input_{{ age }} = select(0.0, history[source + {{ age }}u * CHANNELS], walk.has_state);
{% endfor %}
    for (var token = walk.span.first_token; token < walk.span.first_token + walk.span.tokens; token++) {
        let row = token * {{ x_stride }}u + walk.channel;
        let input_{{ ages }} = {{ "times(x[row + %du], x[row + %du])" % (x_start, gates[0]) if gates else "x[row + %du]" % x_start }};
        var sum = 0.0;
{% for age in range(tap_count) %}
        sum = plus(sum, times(taps[{{ age }}u * CHANNELS + walk.channel], input_{{ age }}));
{% endfor %}
        sum = plus(sum, taps[{{ tap_count }}u * CHANNELS + walk.channel]);
        out[token * {{ out_stride }}u + walk.channel] = {{ "times(sum, x[row + %du])" % gates[1] if gates else "times_sigmoid(sum, sum)" }};
{% for age in range(ages) %}
        input_{{ age }} = input_{{ age + 1 }};
{% endfor %}
        if batch.tokens[token].state_copy != NOWHERE {
{{ save("batch.tokens[token].state_copy") }}
        }
    }
{{ save("walk.span.final_state") }}
}
