// The functions of backends/arithmetic.py. All stay finite for finite arguments, and let a NaN through.
{% macro series(terms, x) %}
    var series = f32({{ terms[0] }});
{% for term in terms[1:] %}
    series = mad(series, {{ x }}, f32({{ term }}));
{% endfor %}
{% endmacro %}
const LN_2 = f32({{ arithmetic.LN_2 }});
const LOG2_E = f32({{ arithmetic.LOG2_E }});
const LN_2_HIGH = f32({{ arithmetic.LN_2_HIGH }});
const LN_2_LOW = f32({{ arithmetic.LN_2 - arithmetic.LN_2_HIGH }});
const ROUNDER = f32({{ arithmetic.ROUNDER }});

// `min`, `max` and `clamp` drop a NaN. Without its pin, NVIDIA's Vulkan driver makes this `select` one of them.
fn at_least(x: f32, bound: f32) -> f32 {
    return select(x, pinned(bound), x < bound);
}

fn at_most(x: f32, bound: f32) -> f32 {
    return select(x, pinned(bound), x > bound);
}

fn reciprocal(x: f32) -> f32 {
    var y = bitcast<f32>({{ arithmetic.RECIPROCAL_SEED }}u - bitcast<u32>(x));
{% for _ in range(3) %}
    y = pinned(mad(y, pinned(mad(-x, y, 1.0)), y));
{% endfor %}
    return y;
}

fn inverse_root(x: f32) -> f32 {
    var y = bitcast<f32>({{ arithmetic.INVERSE_ROOT_SEED }}u - (bitcast<u32>(x) >> 1u));
    let half = times(x, 0.5);
{% for _ in range(3) %}
    y = pinned(mad(y, pinned(mad(-times(half, y), y, 0.5)), y));
{% endfor %}
    return y;
}

fn power_of_two(whole: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(at_least(whole, -127.0) + ROUNDER) + 127u) << 23u);
}

fn small_exp_less_one(small: f32) -> f32 {
{{ series(arithmetic.EXP_TERMS, "small") }}
    return times(series, small);
}

// exp(x) is the first times one more than the second.
fn exp_parts(x: f32) -> vec2<f32> {
    let whole = plus(pinned(mad(x, LOG2_E, ROUNDER)), -ROUNDER);
    let small = pinned(mad(whole, -LN_2_LOW, pinned(mad(whole, -LN_2_HIGH, x))));
    return vec2(power_of_two(whole), small_exp_less_one(small));
}

fn exponential(x: f32) -> f32 {
    let parts = exp_parts(at_most(at_least(x, -88.0), 80.0));
    return pinned(mad(parts.x, parts.y, parts.x));
}

// For x <= 0.
fn two_to_the(x: f32) -> f32 {
    let held = at_least(x, -127.0);
    let whole = plus(plus(held, ROUNDER), -ROUNDER);
    let power = power_of_two(whole);
    return pinned(mad(power, small_exp_less_one(times(plus(held, -whole), LN_2)), power));
}

fn log_of_one_plus(x: f32) -> f32 {
    let z = times(x, reciprocal(plus(x, 2.0)));
    let square = times(z, z);
{{ series(arithmetic.ATANH_TERMS, "square") }}
    return times(plus(z, z), series);
}

fn logarithm(x: f32) -> f32 {
    let exponent = (bitcast<i32>(x) - {{ arithmetic.HALF_ROOT_2_BITS }}) >> 23u;
    let near_one = log_of_one_plus(plus(bitcast<f32>(bitcast<i32>(x) - (exponent << 23u)), -1.0));
    return pinned(mad(f32(exponent), LN_2_HIGH, pinned(mad(f32(exponent), LN_2_LOW, near_one))));
}

fn softplus(x: f32) -> f32 {
    return plus(at_least(x, 0.0), log_of_one_plus(exponential(-abs(x))));
}

fn times_sigmoid(x: f32, z: f32) -> f32 {
    return times(x, reciprocal(plus(exponential(-z), 1.0)));
}

// cap * tanh(x / cap)
fn soft_cap(x: f32, cap: f32, two_over_cap: f32) -> f32 {
    let parts = exp_parts(at_most(at_least(times(x, two_over_cap), -40.0), 40.0));
    let less_one = pinned(mad(parts.x, parts.y, plus(parts.x, -1.0)));
    return times(times(less_one, reciprocal(plus(less_one, 2.0))), cap);
}

// The derivative of soft_cap, given its output.
fn soft_cap_slope(capped: f32, inverse_cap: f32) -> f32 {
    let ratio = times(capped, inverse_cap);
    return plus(1.0, -times(ratio, ratio));
}

// x * sigmoid(z), and its derivative.
fn times_sigmoid_and_slope(x: f32, z: f32, z_slope: f32) -> vec2<f32> {
    let sigmoid = reciprocal(plus(exponential(-z), 1.0));
    return vec2(times(x, sigmoid), times(sigmoid, plus(times(times(x, z_slope), plus(1.0, -sigmoid)), 1.0)));
}
