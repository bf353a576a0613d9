// RMSNorm or LayerNorm on its own. A workgroup takes one row.
{% set threads = 256 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/lanes.wgsl" %}
{% include "fragments/input.wgsl" %}
{% include "fragments/norm.wgsl" %}
{% include "fragments/int8_output.wgsl" if int8_rows is defined else "fragments/output.wgsl" %}

{{ binding() }} var<storage, read> gain: array<Chunk>;
{% if is_layer_norm %}
{{ binding() }} var<storage, read> bias: array<Chunk>;
{% endif %}

{% with name = "partials", count = arithmetic.lanes(columns), sums = 1 %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

fn everywhere(value: f32) -> Chunk {
    return Chunk(vec4(value), vec4(value));
}

fn centred(token: u32, chunk: u32, mean: f32) -> Chunk {
    return {{ "without_padding(added(load_x(token, chunk), everywhere(-mean)), chunk)" if is_layer_norm else "load_x(token, chunk)" }};
}

// The dot product of the centred row with itself, or with ones. Every thread gets it.
fn row_dot(thread: u32, token: u32, mean: f32, with_itself: bool) -> f32 {
    workgroupBarrier();
    if thread < LANES {
        var sum = zero();
        let ones = pinned4(vec4(1.0));
{% for first in range(0, (columns + 7) // 8, arithmetic.lanes(columns)) %}
        {{ "if %du + thread < CHUNKS " % first if loop.last }}{
            let values = centred(token, {{ first }}u + thread, mean);
            sum = add_chunk_dot(sum, values, Chunk(select(ones, values.low, with_itself), select(ones, values.high, with_itself)));
        }
{% endfor %}
        keep_partials(thread, 0u, sum);
    }
    workgroupBarrier();
    return pinned(add_partials(zero(), 0u));
}

fn normed(token: u32, chunk: u32, mean: f32, scale: f32) -> Chunk {
    let gained = with_gain(scaled(centred(token, chunk, mean), scale), gain[chunk]);
    return {{ "added(gained, bias[chunk])" if is_layer_norm else "gained" }};
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let token = group_index(workgroup);
    if token >= row_count() * {{ token_rows }}u {
        return;
    }
    let mean = {{ "times(row_dot(thread, token, 0.0, false), f32(%r))" % (1 / columns) if is_layer_norm else "0.0" }};
    let scale = inverse_rms(row_dot(thread, token, mean, true));
{% if int8_rows is defined %}
    for (var block = thread; block < BLOCKS; block += {{ threads }}u) {
        store_block(token, block{% for chunk in range(4) %}, normed(token, chunk_of(block, {{ chunk }}u), mean, scale){% endfor %});
    }
{% else %}
    for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
        store(token, chunk, normed(token, chunk, mean, scale));
    }
{% endif %}
}
