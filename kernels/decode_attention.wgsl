// Attention for lone tokens, first pass. A workgroup takes one token, one block of its keys, and a few
// query heads that share those keys. merge_attention.wgsl merges the blocks.
{% include "fragments/attention.wgsl" %}
{% include "fragments/splits.wgsl" %}
{% set quads = head_dim // 4 %}
{% set block_keys = arithmetic.BLOCK_KEYS %}

const THREADS = {{ threads }}u;
const GROUP_HEADS = {{ group_heads }}u;
const RUNS = BLOCK_KEYS / 8u;
// Odd, so that heads do not share a bank.
const STRIDE = BLOCK_KEYS + 1u;

{{ binding() }} var<storage, read_write> splits: array<vec4<f32>>;

var<workgroup> key_starts: array<u32, {{ block_keys }}>;
// As [head][key]: scores at first, then weights.
var<workgroup> scores: array<f32, {{ group_heads * (block_keys + 1) }}>;
var<workgroup> run_peaks: array<f32, {{ group_heads * block_keys // 8 }}>;

fn peak_of(head: u32) -> f32 {
    var peak = LOWEST;
{% for run in range(block_keys // 8) %}
    peak = max(peak, run_peaks[head * RUNS + {{ run }}u]);
{% endfor %}
    return ceil(peak);
}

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

    // In place of a key that is not visible, the nearest that is gets read, and weighs nothing.
    for (var key = thread; key < BLOCK_KEYS; key += THREADS) {
        let position = clamp(first_position + key, first_visible(last), last);
        let is_cold = {{ "last - position >= %du" % hot_window if hot_window else "false" }};
        var start = key_start(batch.tokens[token].sequence, position, first_head, is_cold);
{% if batch.has_siblings %}
        // A drafted sibling's own key is not in the page table.
        start = select(start, hot_start(batch.tokens[token].cache_slots[{{ pool }}], first_head), position == last);
{% endif %}
        // This changes nothing, but fetches each 32 bytes of the value while the key is scored.
        var touched = 0u;
{% for quad in range(0, quads, 4 if cache_dtype == "f16" else 2) %}
        touched |= bitcast<u32>(load_value(start, {{ quad }}u).x);
{% endfor %}
        let query = query_start(token, first_head);
        var dots = array({% for _ in range(group_heads) %}zero(), {% endfor %});
{% for quad in range(quads) %}
        let key_{{ quad }} = load_key(start, {{ quad }}u);
{% for head in range(group_heads) %}
        dots[{{ head }}] = add_dot(dots[{{ head }}], queries[query + {{ head * quads + quad }}u], key_{{ quad }});
{% endfor %}
{% endfor %}
        key_starts[key] = start | (touched & zero_bits());
{% for head in range(group_heads) %}
        scores[{{ head }}u * STRIDE + key] = select(LOWEST, score_of(dots[{{ head }}]), position == first_position + key);
{% endfor %}
    }
    workgroupBarrier();

    for (var run = thread; run < GROUP_HEADS * RUNS; run += THREADS) {
        var peak = LOWEST;
{% for key in range(8) %}
        peak = max(peak, scores[run / RUNS * STRIDE + run % RUNS * 8u + {{ key }}u]);
{% endfor %}
        run_peaks[run] = peak;
    }
    workgroupBarrier();

    for (var item = thread; item < GROUP_HEADS * BLOCK_KEYS; item += THREADS) {
        let head = item / BLOCK_KEYS;
        scores[item + head] = two_to_the(plus(scores[item + head], -peak_of(head)));
    }
    workgroupBarrier();

    for (var item = thread; item < GROUP_HEADS * QUADS; item += THREADS) {
        let head = item / QUADS;
        var values = vec4(zero());
        var weight = zero();
        for (var key = 0u; key < BLOCK_KEYS; key += 8u) {
{% for next in range(8) %}
            let value_{{ next }} = load_value(key_starts[key + {{ next }}u], item % QUADS);
{% endfor %}
{% for next in range(8) %}
            let weight_{{ next }} = scores[head * STRIDE + key + {{ next }}u];
            values = mad4(vec4(weight_{{ next }}), value_{{ next }}, values);
            weight = add_on(weight, weight_{{ next }});
{% endfor %}
        }
        let out = split_start(token, first_head + head, split);
        splits[out + item % QUADS] = values;
        if item % QUADS == 0u {
            splits[out + QUADS] = vec4(peak_of(head), weight, 0.0, 0.0);
        }
    }
}
