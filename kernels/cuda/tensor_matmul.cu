// Matrix multiplication in bfloat16 on tensor cores, for any number of tokens. A sum is one chain of instructions, each
// over 16 columns, so no tile can change a bit. Few tokens get many small tiles, each with a deep pipeline of reads.
{% include "fragments/matmul.wgsl" %}
{% set transposes = is_transposed is defined %}
{% if transposes %}

{{ binding() }} var<storage, read> x: array<vec4<u32>>;
{% endif %}

const DYNAMIC_BYTES = {{ stages * (tile_tokens + tile_rows) * depth * 2 }}u;

@compute @workgroup_size({{ 32 * warps }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row < OUTPUTS {
        multiply_tile(tile, thread);
    }
}

#pragma cuda
using Packed = vec4<u32>;  // a chunk in bfloat16

static constexpr u32 THREADS = {{ 32 * warps }}, STAGES = {{ stages }}, DEPTH = {{ depth }}, STAGE_CHUNKS = DEPTH / 8;
static constexpr u32 WARP_TOKENS = {{ warp_tokens }}, WARP_ROWS = {{ warp_rows }}, ROW_WARPS = TILE_ROWS / WARP_ROWS;
{% if transposes %}
// The terms are the weights' rows. A segment goes on from the sums of the one before it.
static constexpr u32 FIRST_TERM = FIRST_ROW / 16 * 16, TERMS = FIRST_ROW + ROWS - FIRST_TERM;
static constexpr u32 X_CHUNKS = {{ (all_rows + 7) // 8 }}, LINE_CHUNKS = TILE_ROWS / 8;
{% else %}
static constexpr u32 FIRST_TERM = 0, TERMS = COLUMNS, X_CHUNKS = CHUNKS, LINE_CHUNKS = STAGE_CHUNKS;
{% endif %}
static constexpr u32 STEPS = (TERMS + DEPTH - 1) / DEPTH, WEIGHT_CHUNKS = TILE_ROWS * STAGE_CHUNKS;

// A stage holds the weights, then x.
static INLINE Packed* stage_of(u32 step) {
    return (Packed*)dynamic_shared + step % STAGES * (TILE_ROWS + TILE_TOKENS) * STAGE_CHUNKS;
}

// The same chunk of eight neighbouring lines lies in different banks.
static INLINE u32 spread(u32 line, u32 chunk, u32 line_chunks) {
    return line * line_chunks + (chunk ^ line % min(line_chunks, 8u));
}

INLINE void fetch_chunk(Packed* target, u32 expert, u32 row, u32 chunk, bool is_real) {
{% if format == "bf16" %}
    copy_async(target, weights.first + (expert * ROWS + min(row, ROWS - 1)) * u64(CHUNKS) + (is_real ? chunk : 0), is_real);
{% else %}
    const Chunk values = decode(load_weights(expert, row, chunk));
    *target = is_real ? pack8xbf16(values.low, values.high) : Packed{};
{% endif %}
}

INLINE void fetch_weights(Tile tile, u32 step, u32 thread) {
    UNROLL for (u32 first = 0; first < WEIGHT_CHUNKS; first += THREADS) {
        const u32 line = (first + thread) / LINE_CHUNKS, own = (first + thread) % LINE_CHUNKS;
        if (WEIGHT_CHUNKS % THREADS && first + thread >= WEIGHT_CHUNKS) break;
        Packed* target = stage_of(step) + spread(line, own, LINE_CHUNKS);
{% if transposes %}
        const u32 row = FIRST_TERM + step * DEPTH + line - FIRST_ROW, chunk = tile.first_row / 8 + own;
        fetch_chunk(target, 0, row, chunk, row < ROWS && chunk < CHUNKS);
{% else %}
        // A lane gets the sums of two lines that are 8 apart. In this order, those are a pair of rows.
        const u32 row = tile.first_row + line / 16 * 16 + line % 8 * 2 + line / 8 % 2, chunk = step * STAGE_CHUNKS + own;
        fetch_chunk(target, tile.expert, row, chunk, CHUNKS % STAGE_CHUNKS == 0 || chunk < CHUNKS);
{% endif %}
    }
}

// A place past the tile's members keeps what it held, which reaches only that place's own sums.
INLINE void fetch_x(Tile tile, u32 step, u32 thread) {
    UNROLL for (u32 first = 0; first < TILE_TOKENS * STAGE_CHUNKS; first += THREADS) {
        const u32 place = (first + thread) / STAGE_CHUNKS, own = (first + thread) % STAGE_CHUNKS;
        const u32 chunk = FIRST_TERM / 8 + step * STAGE_CHUNKS + own;
        const bool is_real = FIRST_TERM / 8 + STEPS * STAGE_CHUNKS <= X_CHUNKS || chunk < X_CHUNKS;
        const Packed* source = x.first + x_row(tile, place) * u64(X_CHUNKS) + (is_real ? chunk : 0);
        if (place < min(tile.members, TILE_TOKENS)) {
            copy_async(stage_of(step) + WEIGHT_CHUNKS + spread(place, own, STAGE_CHUNKS), source, is_real);
        }
    }
}

// Sixteen of the tile's rows, by the sixteen terms from that chunk on.
static INLINE vec4<u32> weight_operand(const Packed* stage, u32 first_row, u32 chunk, u32 lane) {
{% if transposes %}
    return load_transposed(stage + spread(8 * chunk + lane / 16 * 8 + lane % 8, first_row / 8 + lane / 8 % 2, LINE_CHUNKS));
{% else %}
    return load_matrices(stage + spread(first_row + lane % 16, chunk + lane / 16, LINE_CHUNKS));
{% endif %}
}

INLINE vec4<f32> sums_so_far(Tile tile, u32 first_place, u32 first_row, u32 lane) {
    vec4<f32> sums{};
{% if transposes and first_row %}
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 column = min(tile.first_row + first_row + lane / 4 + i / 2 * 8, COLUMNS - 1);
        sums[i] = out[out_row(tile, first_place + lane % 4 * 2 + i % 2) * 4 * CHUNKS + column / 2][column % 2];
    }
{% endif %}
    return sums;
}

// Of eight places and sixteen rows.
INLINE void finish_sums(Tile tile, u32 first_place, u32 first_row, u32 lane, vec4<f32> sums) {
    const u32 place = first_place + lane % 4 * 2;
    UNROLL for (u32 i = 0; i < 2; i++) {
{% if transposes %}
        // Lanes that are 4 apart have the two rows of a pair. Each takes one of their two places.
        const u32 is_odd = lane / 4 % 2;
        const f32 own = is_odd ? sums[2 * i + 1] : sums[2 * i], other = swap_lanes(is_odd ? sums[2 * i] : sums[2 * i + 1], 4);
        finish_pair(tile, place + is_odd, first_row + 8 * i + lane / 8 * 2, {is_odd ? other : own, is_odd ? own : other});
{% else %}
        finish_pair(tile, place + i, first_row + lane / 4 * 2, {sums[i], sums[i + 2]});
{% endif %}
    }
}

INLINE void multiply_tile(Tile tile, u32 thread) {
    const u32 lane = thread % 32, first_row = thread / 32 % ROW_WARPS * WARP_ROWS;
    const u32 first_place = thread / 32 / ROW_WARPS * WARP_TOKENS;
    const bool has_work = first_place < min(tile.members, TILE_TOKENS);

    for (u32 step = 0; step < min(STAGES - 1, STEPS); step++) fetch_weights(tile, step, thread);
{% if tiling == "dense" %}
    await_inputs();
{% endif %}
    for (u32 step = 0; step < STAGES - 1; step++) {
        if (step < STEPS) fetch_x(tile, step, thread);
        end_copy_group();
    }

    vec4<f32> sums[WARP_TOKENS / 8][WARP_ROWS / 16];
    UNROLL for (u32 j = 0; j < WARP_TOKENS / 8; j++) {
        UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++) sums[j][i] = sums_so_far(tile, first_place + 8 * j, first_row + 16 * i, lane);
    }
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        await_copy_groups<STAGES - 2>();
        workgroupBarrier();
        if (const u32 ahead = step + STAGES - 1; ahead < STEPS) {
            fetch_weights(tile, ahead, thread);
            fetch_x(tile, ahead, thread);
        }
        end_copy_group();
        if (!has_work) continue;

        const Packed* stage = stage_of(step);
        UNROLL for (u32 chunk = 0; chunk < STAGE_CHUNKS; chunk += 4) {
            vec4<u32> early[WARP_ROWS / 16], late[WARP_ROWS / 16];
            UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++) {
                early[i] = weight_operand(stage, first_row + 16 * i, chunk, lane);
                late[i] = weight_operand(stage, first_row + 16 * i, chunk + 2, lane);
            }
            UNROLL for (u32 j = 0; j < WARP_TOKENS / 8; j++) {
                const u32 place = first_place + 8 * j + lane % 8;
                const vec4<u32> tokens = load_matrices(stage + WEIGHT_CHUNKS + spread(place, chunk + lane / 8, STAGE_CHUNKS));
                UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++) multiply_bf16(sums[j][i], early[i], tokens.x, tokens.y);
                UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++) multiply_bf16(sums[j][i], late[i], tokens.z, tokens.w);
            }
        }
    }
    if (!has_work) return;
    UNROLL for (u32 j = 0; j < WARP_TOKENS / 8; j++) {
        UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++) finish_sums(tile, first_place + 8 * j, first_row + 16 * i, lane, sums[j][i]);
    }
}
