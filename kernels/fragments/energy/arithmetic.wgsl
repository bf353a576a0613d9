// Arithmetic that every device rounds as NumPy does. Adam and the concave binarize term magnify a difference in the
// last bit until two boards diverge, so each sum and product is rounded once, in the order written here and in
// tasks/energy/cpu.py.

// A compiler cannot know that settings.zero is 0, so it can neither fuse nor reorder across these.
// With XOR, two pins in a row would cancel.
fn pinned(value: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(value) | settings.zero);
}

fn all_pinned(values: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(values) | vec4(settings.zero));
}

fn plus(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    return all_pinned(a + b);
}

fn times(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    return all_pinned(a * b);
}

fn total(values: vec4<f32>) -> f32 {
    return pinned(pinned(pinned(values.x + values.y) + values.z) + values.w);
}

// Each device rounds sqrt and division in its own way. Newton's method needs neither.
fn inverse_root(values: vec4<f32>) -> vec4<f32> {
    var guess = bitcast<vec4<f32>>(vec4(0x5f375a86u) - (bitcast<vec4<u32>>(values) >> vec4(1u)));
{% for _ in range(3) %}
    guess = times(guess, plus(vec4(1.5), -0.5 * times(times(values, guess), guess)));
{% endfor %}
    return guess;
}

fn divided(values: vec4<f32>, positive: vec4<f32>) -> vec4<f32> {
    let root = inverse_root(positive);
    return times(values, times(root, root));
}

fn running_mean(mean: vec4<f32>, values: vec4<f32>, rates: vec4<f32>) -> vec4<f32> {
    return plus(mean, times(rates, plus(values, -mean)));
}
