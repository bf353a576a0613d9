// Attention for lone tokens, first pass. A workgroup takes one token, one block of its keys, and a few
// query heads that share those keys. merge_attention.wgsl merges the blocks.
//
// A few columns of the block are staged at a time, the keys' and then the values', so that neighbouring threads
// read neighbouring words. A thread scores one key for one head, and then sums one column for one head.
{% include "fragments/attention.wgsl" %}
{% include "fragments/splits.wgsl" %}
{% set quads = head_dim // 4 %}
{% set block_keys = arithmetic.BLOCK_KEYS %}
{% set slices = (quads + most_staged_quads - 1) // most_staged_quads %}
{% set slice_quads = (quads + slices - 1) // slices %}
{% set reads = (block_keys * slice_quads + threads - 1) // threads %}
{% set query_reads = (group_heads * slice_quads + threads - 1) // threads %}
{% set turns = (group_heads * block_keys + threads - 1) // threads %}
{# How many stages are on their way at once. #}
{% set ahead = [16 // reads, 1] | max %}

const THREADS = {{ threads }}u;
const GROUP_HEADS = {{ group_heads }}u;
const SLICE_QUADS = {{ slice_quads }}u;
const RUNS = BLOCK_KEYS / 8u;
// Odd, so that keys do not share a bank.
const STRIDE = 4u * SLICE_QUADS + 1u;

{{ binding() }} var<storage, read_write> splits: array<f32>;

// As [key][column], and [head][quad].
var<workgroup> staged: array<f32, {{ block_keys * (4 * slice_quads + 1) }}>;
var<workgroup> staged_queries: array<vec4<f32>, {{ group_heads * slice_quads }}>;
// As [head][key]: scores at first, then weights.
var<workgroup> scores: array<f32, {{ group_heads * block_keys }}>;
var<workgroup> run_peaks: array<f32, {{ group_heads * block_keys // 8 }}>;

// In place of a key that is not visible, the nearest that is gets read, and weighs nothing.
fn start_of(token: u32, head: u32, wanted: u32) -> u32 {
    let last = batch.tokens[token].position;
    let position = clamp(wanted, first_visible(last), last);
    let start = key_start(batch.tokens[token].sequence, position, head, {{ "last - position >= %du" % hot_window if hot_window else "false" }});
{% if batch.has_siblings %}
    // A drafted sibling's own key is not in the page table.
    return select(start, hot_start(batch.tokens[token].cache_slots[{{ pool }}], head), position == last);
{% else %}
    return start;
{% endif %}
}

fn quad_of(slice: u32, piece: u32) -> u32 {
    return min(slice * SLICE_QUADS + piece % SLICE_QUADS, QUADS - 1u);
}

fn stage(piece: u32, values: vec4<f32>) {
    if piece < BLOCK_KEYS * SLICE_QUADS {
{% for part in "xyzw" %}
        staged[piece / SLICE_QUADS * STRIDE + piece % SLICE_QUADS * 4u + {{ loop.index0 }}u] = values.{{ part }};
{% endfor %}
    }
}

// An item is one head and one key.
fn add_slice(so_far: f32, item: u32, count: u32) -> f32 {
    var sum = so_far;
    for (var quad = 0u; quad < count; quad++) {
        let first = item % BLOCK_KEYS * STRIDE + 4u * quad;
        let key = vec4(staged[first], staged[first + 1u], staged[first + 2u], staged[first + 3u]);
        sum = add_dot(sum, staged_queries[min(item / BLOCK_KEYS, GROUP_HEADS - 1u) * SLICE_QUADS + quad], key);
    }
    return sum;
}

fn peak_of(head: u32) -> f32 {
    var peak = LOWEST;
{% for run in range(block_keys // 8) %}
    peak = max(peak, run_peaks[head * RUNS + {{ run }}u]);
{% endfor %}
    return ceil(peak);
}

fn weigh(thread: u32) {
    workgroupBarrier();
    for (var run = thread; run < GROUP_HEADS * RUNS; run += THREADS) {
        var peak = LOWEST;
{% for key in range(8) %}
        peak = max(peak, scores[8u * run + {{ key }}u]);
{% endfor %}
        run_peaks[run] = peak;
    }
    workgroupBarrier();
    for (var item = thread; item < GROUP_HEADS * BLOCK_KEYS; item += THREADS) {
        scores[item] = two_to_the(plus(scores[item], -peak_of(item / BLOCK_KEYS)));
    }
}

fn sum_slice(thread: u32, slice: u32, token: u32, first_head: u32, split: u32) {
    for (var item = thread; item < GROUP_HEADS * 4u * SLICE_QUADS; item += THREADS) {
        let head = item / (4u * SLICE_QUADS);
        let own = item % (4u * SLICE_QUADS);
        var sum = zero();
        var total_weight = zero();
        for (var key = 0u; key < BLOCK_KEYS; key += 16u) {
{% for next in range(16) %}
            let weight_{{ next }} = scores[head * BLOCK_KEYS + key + {{ next }}u];
            sum = mad(weight_{{ next }}, staged[(key + {{ next }}u) * STRIDE + own], sum);
            total_weight = add_on(total_weight, weight_{{ next }});
{% endfor %}
        }
        let start = 4u * split_start(token, first_head + head, split);
        let column = 4u * slice * SLICE_QUADS + own;
        if column < 4u * QUADS {
            splits[start + column] = sum;
        }
        if column == 0u {
            splits[start + 4u * QUADS] = peak_of(head);
            splits[start + 4u * QUADS + 1u] = total_weight;
        }
    }
}

{% macro read_stage(number) %}
{% for read in range(reads) %}
    let quad_{{ number }}_{{ read }} = load_{{ "key" if number < slices else "value" }}(start_{{ read }}, quad_of({{ number % slices }}u, thread + {{ read }}u * THREADS));
{% endfor %}
{% for read in range(query_reads) if number < slices %}
{% set piece = "(thread + %du * THREADS)" % read %}
    let query_{{ number }}_{{ read }} = queries[query_start(token, first_head + min({{ piece }} / SLICE_QUADS, GROUP_HEADS - 1u)) + quad_of({{ number }}u, {{ piece }})];
{% endfor %}
{% endmacro %}
@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let first_head = group_index(workgroup) % (HEADS / GROUP_HEADS) * GROUP_HEADS;
    let split_count = min(batch.key_split_count, {{ max_splits }}u);
    let split = group_index(workgroup) / (HEADS / GROUP_HEADS) % split_count;
    let token = group_index(workgroup) / (HEADS / GROUP_HEADS) / split_count;
    if token >= batch.lone_count {
        return;
    }
    let last = batch.tokens[token].position;
    let first_position = (first_split(last) + split) * BLOCK_KEYS;
    if first_position > last {
        return;
    }
{% for read in range(reads) %}
    let start_{{ read }} = start_of(token, first_head, first_position + (thread + {{ read }}u * THREADS) / SLICE_QUADS);
{% endfor %}
    await_inputs();
{% for number in range([ahead, 2 * slices] | min) %}
{{ read_stage(number) }}
{% endfor %}
    var dots = array({% for _ in range(turns) %}zero(), {% endfor %});
{% for number in range(2 * slices) %}

{% if number not in (0, slices) %}
    workgroupBarrier();
{% endif %}
{% for read in range(reads) %}
    stage(thread + {{ read }}u * THREADS, quad_{{ number }}_{{ read }});
{% endfor %}
{% for read in range(query_reads) if number < slices %}
    if thread + {{ read }}u * THREADS < GROUP_HEADS * SLICE_QUADS {
        staged_queries[thread + {{ read }}u * THREADS] = query_{{ number }}_{{ read }};
    }
{% endfor %}
    workgroupBarrier();
{{ read_stage(number + ahead) if number + ahead < 2 * slices }}
{% if number >= slices %}
    sum_slice(thread, {{ number - slices }}u, token, first_head, split);
{% else %}
{% for turn in range(turns) %}
    dots[{{ turn }}] = add_slice(dots[{{ turn }}], thread + {{ turn }}u * THREADS, {{ [slice_quads, quads - number * slice_quads] | min }}u);
{% endfor %}
{% endif %}
{% if number == slices - 1 %}
{% for turn in range(turns) %}
    let item_{{ turn }} = thread + {{ turn }}u * THREADS;
    if item_{{ turn }} < GROUP_HEADS * BLOCK_KEYS {
        let position = first_position + item_{{ turn }} % BLOCK_KEYS;
        scores[item_{{ turn }}] = select(LOWEST, score_of(dots[{{ turn }}]), first_visible(last) <= position && position <= last);
    }
{% endfor %}
    weigh(thread);
{% endif %}
{% endfor %}
}
