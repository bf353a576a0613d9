// LoRA's B (A x), after shrink.wgsl. Each is one chain, to which the padding of the rank adds exact zeros.
{% set updates_access = "read" %}
{% include "fragments/updates.wgsl" %}

fn projection_of(row: u32) -> u32 {
{% if parts_alternate %}
    return row % 2u;
{% else %}
    return 0u{% for start in update_parts[1:] %} + u32(row >= {{ start }}u){% endfor %};
{% endif %}
}

fn update_of(token: u32, pair: u32) -> vec2<f32> {
    let entry = entry_of(token);
    let b = entry.a_start + (PROJECTIONS * 8u * CHUNKS + 2u * pair) * entry.rank;
    let low = entry.low_start + token * entry.low_stride + vec2(projection_of(2u * pair), projection_of(2u * pair + 1u)) * entry.rank;
    var sums = vec2(zero());
    for (var quad = 0u; quad < entry.rank; quad += 4u) {
{% for offset in range(4) %}
        sums.x = add_dot(sums.x, update_quad(b + quad + {{ offset }}u), update_quad(low.x + quad + {{ offset }}u));
        sums.y = add_dot(sums.y, update_quad(b + entry.rank + quad + {{ offset }}u), update_quad(low.y + quad + {{ offset }}u));
{% endfor %}
    }
    return sums;
}
