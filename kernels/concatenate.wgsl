// Copies pieces of some values end to end. A thread takes one element of one token.
{% include "fragments/common.wgsl" %}

{% for name, _ in sources %}
{{ binding() }} var<storage, read> {{ name }}: array<f32>;
{% endfor %}
// For each element, its source's number and then its offset in a token's rows there. A further number stands for zero.
{{ binding() }} var<storage, read> places: array<u32>;
{{ binding() }} var<storage, read_write> out: array<f32>;

const WIDTH = {{ width }}u;
const GROUPS = {{ (width * depth + threads - 1) // threads }}u;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup) / GROUPS;
    let element = group_index(workgroup) % GROUPS * {{ threads }}u + thread;
    if token >= batch.token_count || element >= {{ width * depth }}u {
        return;
    }
    let source = places[element] >> {{ source_shift }}u;
    let offset = places[element] & {{ 2 ** source_shift - 1 }}u;
    var value = 0.0;
{% for name, stride in sources %}
    if source == {{ loop.index0 }}u {
        value = {{ name }}[token * {{ stride }}u + offset];
    }
{% endfor %}
    out[(token * {{ depth }}u + element / WIDTH) * {{ out_stride }}u + element % WIDTH] = value;
}
