// In base 2.
fn score_of(product: f32) -> f32 {
{% if cap %}
    return times(soft_cap(times(product, f32({{ scale }})), f32({{ cap }}), f32({{ 2 / cap }})), LOG2_E);
{% else %}
    return times(product, f32({{ scale * arithmetic.LOG2_E }}));
{% endif %}
}
