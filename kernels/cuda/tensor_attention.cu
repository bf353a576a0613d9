// Attention on tensor cores, with queries, keys, weights and values in float16. A warp takes sixteen queries.
//
// For runs of tokens, a warp has sixteen tokens of one head, and merges the blocks of keys itself. For a lone token it
// has the heads that share a key, and one block, which merge_attention.wgsl merges. Both compute a block alike.
{% include "fragments/attention.wgsl" %}
{% include "fragments/splits.wgsl" if is_lone else "fragments/attention_output.wgsl" %}
{% if is_lone %}

{{ binding() }} var<storage, read_write> splits: array<vec4<f32>>;
{% endif %}
{% set threads = 64 if is_lone else 32 * group_heads * ((tile_tokens + 15) // 16) %}
{% set stages = 1 if is_lone or head_dim > 128 else 2 %}

const GROUP_HEADS = {{ group_heads }}u;
const DYNAMIC_BYTES = {{ stages * 2 * arithmetic.BLOCK_KEYS * (2 * head_dim + 16) }}u;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let groups = HEADS / GROUP_HEADS;
    attend(group_index(workgroup) / groups, group_index(workgroup) % groups * GROUP_HEADS, thread);
}

#pragma cuda
// A chunk is eight halves.
static constexpr u32 THREADS = {{ threads }}, STAGES = {{ stages }}, HEAD_CHUNKS = QUADS / 2;
static constexpr u32 LINE_BYTES = 16 * (HEAD_CHUNKS + 1);  // an odd number of chunks, so that neighbouring keys lie in different banks
static constexpr u32 WINDOW = {{ window or 2 ** 30 }}, ONES = 0x3c003c00;

// A lane has two of the warp's rows, 8 apart.
struct Queries {
    vec2<u32> positions;
    vec4<u32> operands[HEAD_CHUNKS / 2];
};

struct Block {
    vec2<f32> peaks;
    vec4<u32> weights[BLOCK_KEYS / 16];
};

// A stage holds a block's keys, then its values.
static INLINE u32 address(u32 block, u32 line, u32 chunk) {
    return shared_start() + (block / BLOCK_KEYS % STAGES * 2 * BLOCK_KEYS + line) * LINE_BYTES + 16 * chunk;
}

// In place of a key that no query sees, the nearest that one does gets read, and weighs nothing.
INLINE void fetch_block(u32 block, u32 token, u32 oldest, u32 newest, u32 head, u32 thread) {
    const u32 sequence = batch.tokens[token].sequence;
    UNROLL for (u32 first = 0; first < BLOCK_KEYS * HEAD_CHUNKS; first += THREADS) {
        const u32 key = (first + thread) / HEAD_CHUNKS, chunk = (first + thread) % HEAD_CHUNKS;
        if (BLOCK_KEYS * HEAD_CHUNKS % THREADS && key >= BLOCK_KEYS) break;
        const u32 position = clamp(block + key, oldest, newest);
        u32 start = key_start(sequence, position, head, false);
{% if is_lone and batch.has_siblings %}
        // A drafted sibling's own key is not in the page table.
        if (position == newest) start = hot_start(batch.tokens[token].cache_slots[{{ pool }}], head);
{% endif %}
        copy_async(address(block, key, chunk), &cache[start + 2 * chunk]);
        copy_async(address(block, BLOCK_KEYS + key, chunk), &cache[start + KV_HEADS * QUADS + 2 * chunk]);
    }
    end_copy_group();
}

INLINE Queries load_queries(vec2<u32> tokens, vec2<u32> heads, u32 lane) {
    Queries own;
    UNROLL for (u32 row = 0; row < 2; row++) {
        own.positions[row] = batch.tokens[tokens[row]].position;
        UNROLL for (u32 chunk = 0; chunk < HEAD_CHUNKS; chunk++) {
            const vec4<f32> quad = queries[query_start(tokens[row], heads[row]) + 2 * chunk + lane / 2 % 2];
            own.operands[chunk / 2][chunk % 2 * 2 + row] = pack2x16float(lane % 2 ? swizzle<2, 3>(quad) : swizzle<0, 1>(quad));
        }
    }
    return own;
}

INLINE Block weigh(const Queries& own, u32 block, u32 lane) {
    vec4<f32> scores[BLOCK_KEYS / 8] = {};
    UNROLL for (u32 chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
        UNROLL for (u32 run = 0; run < BLOCK_KEYS / 8; run += 2) {
            const vec4<u32> keys = load_matrices(address(block, 8 * run + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
            multiply_f16(scores[run], own.operands[chunk / 2], keys.x, keys.y);
            multiply_f16(scores[run + 1], own.operands[chunk / 2], keys.z, keys.w);
        }
    }
    Block found;
    UNROLL for (u32 row = 0; row < 2; row++) {
        // The age of a future key wraps round to a huge one.
        const u32 first_age = own.positions[row] - block - lane % 4 * 2;
        f32 peak = LOWEST;
        UNROLL for (u32 i = 0; i < BLOCK_KEYS / 4; i++) {
            f32& score = scores[i / 2][2 * row + i % 2];
            score = first_age - (i / 2 * 8 + i % 2) < WINDOW ? score_of(score) : LOWEST;
            peak = max(peak, score);
        }
        peak = max(peak, swap_lanes(peak, 1));
        found.peaks[row] = peak = ceil(max(peak, swap_lanes(peak, 2)));
        // A token that sees none of the block must give its keys no weight.
        const f32 offset = peak == LOWEST ? 0 : peak;
        UNROLL for (u32 run = 0; run < BLOCK_KEYS / 8; run++) {
            const vec2<f32> weights{quick_exp2(scores[run][2 * row] - offset), quick_exp2(scores[run][2 * row + 1] - offset)};
            found.weights[run / 2][run % 2 * 2 + row] = pack2x16float(weights);
        }
    }
    return found;
}

// As the sum over a column of ones, for both rows.
static INLINE vec2<f32> total_weights(const Block& found) {
    vec4<f32> sums{};
    UNROLL for (u32 run = 0; run < BLOCK_KEYS / 16; run++) multiply_f16(sums, found.weights[run], ONES, ONES);
    return {sums.x, sums.z};
}

// The weighted sums of two chunks of the values.
static INLINE array<vec4<f32>, 2> weighted_values(const Block& found, u32 block, u32 chunk, u32 lane) {
    array<vec4<f32>, 2> sums{};
    UNROLL for (u32 run = 0; run < BLOCK_KEYS / 16; run++) {
        const vec4<u32> values = load_transposed(address(block, BLOCK_KEYS + 16 * run + lane % 16, chunk + lane / 16));
        multiply_f16(sums[0], found.weights[run], values.x, values.y);
        multiply_f16(sums[1], found.weights[run], values.z, values.w);
    }
    return sums;
}

// From two elements of each of a lane's rows to a whole quad of one: the first in an even lane, the second in an odd one.
static INLINE vec4<f32> as_quad(vec4<f32> sums, u32 lane) {
    const f32 first = swap_lanes(lane % 2 ? sums.x : sums.z, 1), second = swap_lanes(lane % 2 ? sums.y : sums.w, 1);
    return lane % 2 ? vec4<f32>{first, second, sums.z, sums.w} : vec4<f32>{sums.x, sums.y, first, second};
}
{% if is_lone %}

INLINE void attend(u32 item, u32 first_head, u32 thread) {
    const u32 split_count = min(batch.key_split_count, {{ max_splits }}u), split = item % split_count, token = item / split_count;
    if (token >= batch.lone_count) return;
    const u32 last = batch.tokens[token].position, block = (first_split(last) + split) * BLOCK_KEYS, lane = thread % 32;
    if (block > last) return;

    fetch_block(block, token, first_visible(last), last, first_head, thread);
    const Queries own = load_queries({token, token}, first_head + min(vec2<u32>{lane / 4, lane / 4 + 8}, GROUP_HEADS - 1), lane);
    await_copy_groups<0>();
    workgroupBarrier();
    if (thread >= 32) return;

    const Block found = weigh(own, block, lane);
    const u32 head = lane / 4 + lane % 2 * 8, start = split_start(token, first_head + head, split);
    UNROLL for (u32 chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
        const auto sums = weighted_values(found, block, chunk, lane);
        UNROLL for (u32 i = 0; i < 2; i++) {
            const vec4<f32> quad = as_quad(sums[i], lane);
            if (head < GROUP_HEADS) splits[start + 2 * (chunk + i) + lane / 2 % 2] = quad;
        }
    }
    const vec2<f32> weights = total_weights(found);
    if (head < GROUP_HEADS && lane % 4 < 2) splits[start + QUADS] = {found.peaks[lane % 2], weights[lane % 2], 0, 0};
}
{% else %}

INLINE void attend(u32 tiles_after, u32 first_head, u32 thread) {
    if (tiles_after >= batch.query_tile_count) return;
    // Late tiles have the most keys, so they start first.
    const QueryTile tile = batch.query_tiles[batch.query_tile_count - 1 - tiles_after];
    const u32 first_position = batch.tokens[tile.first_token].position, last_position = first_position + tile.tokens - 1;
    const u32 lane = thread % 32, head = first_head + thread / 32 % GROUP_HEADS, first_member = thread / 32 / GROUP_HEADS * 16;
    const u32 oldest = first_visible(first_position), first_block = oldest / BLOCK_KEYS * BLOCK_KEYS;
    const vec2<u32> members = first_member + vec2<u32>{lane / 4, lane / 4 + 8};

    fetch_block(first_block, tile.first_token, oldest, last_position, head, thread);
    const Queries own = load_queries(tile.first_token + min(members, tile.tokens - 1), {head, head}, lane);
    vec2<f32> peaks = vec2_of(first_peak_and_weight(head).x), weights = vec2_of(first_peak_and_weight(head).y);
    vec4<f32> sums[HEAD_CHUNKS] = {};
    for (u32 block = first_block; block <= last_position; block += BLOCK_KEYS) {
        const bool has_next = block + BLOCK_KEYS <= last_position;
        await_copy_groups<0>();
        workgroupBarrier();
        if (STAGES > 1 && has_next) fetch_block(block + BLOCK_KEYS, tile.first_token, oldest, last_position, head, thread);
        if (first_member < tile.tokens) {
            const Block found = weigh(own, block, lane);
            const vec2<f32> shrink[] = {shrinks(peaks.x, found.peaks.x), shrinks(peaks.y, found.peaks.y)};
            const vec2<f32> block_weights = total_weights(found);
            weights = {merged(weights.x, block_weights.x, shrink[0]), merged(weights.y, block_weights.y, shrink[1])};
            peaks = max(peaks, found.peaks);
            UNROLL for (u32 chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
                const auto more = weighted_values(found, block, chunk, lane);
                UNROLL for (u32 i = 0; i < 8; i++) {
                    f32& sum = sums[chunk + i / 4][i % 4];
                    sum = merged(sum, more[i / 4][i % 4], shrink[i / 2 % 2]);
                }
            }
        }
        if (STAGES == 1 && has_next) {
            workgroupBarrier();
            fetch_block(block + BLOCK_KEYS, tile.first_token, oldest, last_position, head, thread);
        }
    }
    UNROLL for (u32 chunk = 0; chunk < HEAD_CHUNKS; chunk++) {
        const vec4<f32> quad = as_quad(sums[chunk], lane);
        if (const u32 member = members[lane % 2]; member < tile.tokens) {
            finish_quad(tile.first_token + member, head, 2 * chunk + lane / 2 % 2, quad, weights[lane % 2]);
        }
    }
}
{% endif %}
