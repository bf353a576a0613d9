// The normal distribution's CDF, and its density over that at zero.
fn cdf_and_bell(x: f32) -> vec2<f32> {
    let held = at_most(abs(x), 15.0);
    let t = reciprocal(pinned(mad(held, 0.25, 1.0)));
    var series = f32({{ arithmetic.TAIL_TERMS[0] }});
{% for term in arithmetic.TAIL_TERMS[1:] %}
    series = mad(series, t, f32({{ term }}));
{% endfor %}
    let bell = exponential(times(times(held, held), -0.5));
    let tail = times(times(series, t), bell);
    return vec2(select(plus(1.0, -tail), tail, x < 0.0), bell);
}

fn activate(x: f32) -> f32 {
    return times(x, cdf_and_bell(x).x);
}

fn activation_and_slope(x: f32) -> vec2<f32> {
    let both = cdf_and_bell(x);
    let pull = times(times(clamp(x, -15.0, 15.0), f32({{ arithmetic.NORMAL_PEAK }})), both.y);
    return vec2(times(x, both.x), plus(both.x, pull));
}
