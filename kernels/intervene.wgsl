// Copies a value, and applies each token's edits to it in order. A workgroup takes one token. A thread keeps to the
// chunks of one lane of the dot product, so it reads back only what it wrote itself.
{% set threads = 128 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/chunk.wgsl" %}
{% include "fragments/lanes.wgsl" %}
{% include "fragments/input.wgsl" %}

// edits[0] is how many edits a token has in this step. Each token's follow, as a kind and the number of a vector.
{{ binding() }} var<storage, read> edits: array<u32>;
{{ binding() }} var<storage, read> vectors: array<Chunk>;
{{ binding() }} var<storage, read_write> out: array<Chunk>;

// These follow graph/edits.py. 0 leaves the row as it is.
const MULTIPLY = 1u;
const ADD = 2u;
const PROJECT = 3u;
const REPLACE = 4u;
const DEPTH = {{ depth }}u;

{% with name = "partials", count = arithmetic.lanes(columns), sums = 1 %}
{% include "fragments/lane_sums.wgsl" %}
{% endwith %}

fn current(row: u32, chunk: u32, is_first: bool) -> Chunk {
    if is_first {
        return load_x(row * DEPTH + chunk / CHUNKS, chunk % CHUNKS);
    }
    return out[row * DEPTH * CHUNKS + chunk];
}

fn replaced(old: vec4<f32>, given: vec4<f32>) -> vec4<f32> {
    return vec4({% for part in "xyzw" %}select(old.{{ part }}, given.{{ part }}, is_finite(given.{{ part }})), {% endfor %});
}

fn edited(kind: u32, values: Chunk, given: Chunk, along: f32) -> Chunk {
    if kind == MULTIPLY {
        return with_gain(values, given);
    }
    if kind == ADD {
        return added(values, given);
    }
    if kind == PROJECT {
        return added(values, scaled(given, -along));
    }
    if kind == REPLACE {
        return Chunk(replaced(values.low, given.low), replaced(values.high, given.high));
    }
    return values;
}

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let row = group_index(workgroup);
    if row >= row_count() {
        return;
    }
    let token = {{ "row" if axis == "tokens" else "batch.outputs[row]" }};
    let count = edits[0];
    let own_chunks = select(0u, DEPTH * CHUNKS, thread < LANES);
    for (var number = 0u; number < count; number++) {
        let kind = edits[1u + 2u * (token * count + number)];
        let first = edits[2u + 2u * (token * count + number)] * DEPTH * CHUNKS;
        var along = 0.0;
        if kind == PROJECT {
            var sum = zero();
            for (var chunk = thread; chunk < own_chunks; chunk += LANES) {
                sum = add_chunk_dot(sum, current(row, chunk, number == 0u), vectors[first + chunk]);
            }
            workgroupBarrier();
            if thread < LANES {
                keep_partials(thread, 0u, sum);
            }
            workgroupBarrier();
            along = pinned(add_partials(zero(), 0u));
        }
        for (var chunk = thread; chunk < own_chunks; chunk += LANES) {
            let values = current(row, chunk, number == 0u);
            out[row * DEPTH * CHUNKS + chunk] = edited(kind, values, vectors[first + chunk], along);
        }
    }
}
