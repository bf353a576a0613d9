// Sums of probabilities as 64-bit integers, low word first, so that their order cannot matter.
alias Mass = vec2<u32>;

var<workgroup> low_masses: array<u32, {{ threads }}>;
var<workgroup> high_masses: array<u32, {{ threads }}>;

// Of a token whose score is so far below the best.
fn mass_of(gap: f32) -> Mass {
    let weight = exponential(gap) * f32({{ 2.0 ** (arithmetic.MASS_BITS - 24) }});
    let high = floor(weight);
    return Mass((u32(high) << 24u) | u32(pinned(weight - high) * 0x1p24f), u32(high) >> 8u);
}

fn add_masses(a: Mass, b: Mass) -> Mass {
    return Mass(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

// Every thread gets the sum of all threads' masses.
fn workgroup_mass(thread: u32, mass: Mass) -> Mass {
    var sum = mass;
    workgroupBarrier();
{% for half in halvings(threads) %}
    if thread >= {{ half }}u && thread < {{ 2 * half }}u {
        low_masses[thread] = sum.x;
        high_masses[thread] = sum.y;
    }
    workgroupBarrier();
    if thread < {{ half }}u {
        sum = add_masses(sum, Mass(low_masses[thread + {{ half }}u], high_masses[thread + {{ half }}u]));
    }
{% endfor %}
    if thread == 0u {
        low_masses[0] = sum.x;
        high_masses[0] = sum.y;
    }
    workgroupBarrier();
    return Mass(low_masses[0], high_masses[0]);
}
