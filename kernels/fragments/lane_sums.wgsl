// Adding `count` lanes from left to right, for several `sums`. Lanes are read in groups, which keeps the code short
// and many reads in flight. The odd length of a lane avoids bank conflicts.
{% set group = [32 if count % 32 == 0 else 16, count] | min %}
var<workgroup> {{ name }}: array<array<array<f32, {{ sums + 1 - sums % 2 }}>, {{ group }}>, {{ (count + group - 1) // group }}>;

fn keep_{{ name }}(lane: u32, sum: u32, value: f32) {
    {{ name }}[lane / {{ group }}u][lane % {{ group }}u][sum] = value;
}

fn add_{{ name }}(first: f32, sum: u32) -> f32 {
    var total = first;
    for (var group = 0u; group < {{ count // group }}u; group++) {
{% for lane in range(group) %}
        let term_{{ lane }} = {{ name }}[group][{{ lane }}][sum];
{% endfor %}
{% for lane in range(group) %}
        total = add_on(total, term_{{ lane }});
{% endfor %}
    }
{% for lane in range(count % group) %}
    total = add_on(total, {{ name }}[{{ count // group }}][{{ lane }}][sum]);
{% endfor %}
    return total;
}
