// Takes a step of AdamW, and clears the gradient. A thread takes one parameter.
{% include "fragments/common.wgsl" %}

// The AdamStep of backends/training.py, with the factor that clips in place of `max_norm`.
struct AdamStep {
    gradient_scale: f32,
    clipping: f32,
    mean_rate: f32,
    square_rate: f32,
    root_scale: f32,
    eps: f32,
    kept: f32,
    step_size: f32,
}

{{ binding() }} var<storage, read> adam: AdamStep;
{% for slot in ("parameters", "gradients", "means", "squares") %}
{{ binding() }} var<storage, read_write> {{ slot }}: array<f32>;
{% endfor %}

fn towards(mean: f32, value: f32, rate: f32) -> f32 {
    return plus(mean, times(plus(value, -mean), rate));
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let at = group_index(workgroup) * {{ threads }}u + thread;
    if at >= {{ count }}u {
        return;
    }
    let gradient = times(times(gradients[at], adam.gradient_scale), adam.clipping);
    let mean = towards(means[at], gradient, adam.mean_rate);
    let square = towards(squares[at], times(gradient, gradient), adam.square_rate);
    let divisor = plus(times(times(square, inverse_root(square)), adam.root_scale), adam.eps);
    parameters[at] = plus(times(parameters[at], adam.kept), -times(times(mean, adam.step_size), reciprocal(divisor)));
    means[at] = mean;
    squares[at] = square;
    gradients[at] = 0.0;
}
