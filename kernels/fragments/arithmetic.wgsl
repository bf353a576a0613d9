// The operations of docs/arithmetic.md. Compilers fuse and reorder plain `+` and `*`, so kernels use only these.
{% set is_emulated = batch.fma == "software" %}

// No compiler can know that this is zero.
fn zero_bits() -> u32 {
    return batch.token_count >> 31u;
}

// Where a chain starts. From a literal, its first step would become a product, which may be moved.
fn zero() -> f32 {
    return bitcast<f32>(zero_bits());
}
{% for n, floats, words in (("", "f32", "u32"), ("4", "vec4<f32>", "vec4<u32>")) %}

// A value that must be computed as written, because its bits are used. With XOR, two pins in a row would cancel.
fn pinned{{ n }}(x: {{ floats }}) -> {{ floats }} {
    return bitcast<{{ floats }}>(bitcast<{{ words }}>(x) | {{ words }}(zero_bits()));
}

// GPUs flush subnormals by themselves.
fn flushed{{ n }}(x: {{ floats }}) -> {{ floats }} {
{% if is_emulated %}
    return select(x, {{ floats }}(0.0), (bitcast<{{ words }}>(x) & {{ words }}(0x7f800000u)) == {{ words }}(0u));
{% else %}
    return x;
{% endif %}
}

fn plus{{ n }}(a: {{ floats }}, b: {{ floats }}) -> {{ floats }} {
    return flushed{{ n }}(pinned{{ n }}(flushed{{ n }}(a) + flushed{{ n }}(b)));
}

fn times{{ n }}(a: {{ floats }}, b: {{ floats }}) -> {{ floats }} {
    return flushed{{ n }}(pinned{{ n }}(flushed{{ n }}(a) * flushed{{ n }}(b)));
}
{% endfor %}

// A step of a running sum, which GPUs keep in order without a pin.
fn add_on(sum: f32, term: f32) -> f32 {
    return {{ "plus(sum, term)" if is_emulated else "sum + term" }};
}
{% if is_emulated %}

fn pinned_double(x: f64) -> f64 {
    return bitcast<f64>(bitcast<u64>(x) | u64(zero_bits()));
}

// For a device that splits `fma`. The f64 sum is rounded to odd, so that rounding it again does no harm.
fn mad(a: f32, b: f32, c: f32) -> f32 {
    let product = pinned_double(f64(flushed(a)) * f64(flushed(b)));
    let addend = f64(flushed(c));
    let total = pinned_double(product + addend);
    // Taking the larger term off the total is exact, and leaves what was kept of the smaller.
    let is_larger = abs(product) > abs(addend);
    let lost = select(product, addend, is_larger) - pinned_double(total - select(addend, product, is_larger));
    let towards_zero = bitcast<u64>(total) - u64(lost * total < 0.0lf);
    return flushed(f32(bitcast<f64>(towards_zero | u64(abs(lost) > 0.0lf))));
}
{% else %}

fn mad(a: f32, b: f32, c: f32) -> f32 {
    return fma(a, b, c);
}
{% endif %}

fn mad4(a: vec4<f32>, b: vec4<f32>, c: vec4<f32>) -> vec4<f32> {
    return vec4({% for part in "xyzw" %}mad(a.{{ part }}, b.{{ part }}, c.{{ part }}), {% endfor %});
}

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return mad(a.w, b.w, mad(a.z, b.z, mad(a.y, b.y, mad(a.x, b.x, sum))));
}

{% include "fragments/math.wgsl" %}
