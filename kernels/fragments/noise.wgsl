// Counter-based Gumbel noise. backends/cpu/sampling.py has the same generator.

// The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011).
fn threefry(key_0: u32, key_1: u32, first: u32, second: u32) -> u32 {
    let key_2 = key_0 ^ key_1 ^ 0x1bd11bdau;
    var x = first + key_0;
    var y = second + key_1;
{% for block in range(1, 6) %}
{% for rotation in loop.cycle((13, 15, 26, 6), (17, 29, 16, 24)) %}
    x += y;
    y = ((y << {{ rotation }}u) | (y >> {{ 32 - rotation }}u)) ^ x;
{% endfor %}
    x += key_{{ block % 3 }};
    y += key_{{ (block + 1) % 3 }} + {{ block }}u;
{% endfor %}
    return x;
}

fn gumbel(bits: u32) -> f32 {
    // 23 bits and a half are exact in f32 and never reach 0 or 1.
    let uniform = (f32(bits >> 9u) + 0.5) * 0x1p-23f;
    return -logarithm(-logarithm(pinned(uniform)));
}
