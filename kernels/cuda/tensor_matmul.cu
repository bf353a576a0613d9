// Matrix multiplication in bfloat16 on tensor cores, for any number of tokens. A sum is one chain of instructions, each
// over 16 columns, so no tile can change a bit. Few tokens get many small tiles, each with a deep pipeline of reads.
{% include "fragments/matmul.wgsl" %}
{% set transposes = is_transposed is defined %}
{% set warps = tile_tokens // warp_tokens * tile_rows // warp_rows %}
{% if transposes %}

{{ binding() }} var<storage, read> x: array<vec4<u32>>;
{% endif %}

const DYNAMIC_BYTES = {{ stages * (tile_tokens + tile_rows) * depth * 2 }}u;

@compute @workgroup_size({{ 32 * (warps + fetch_warps) }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row < OUTPUTS {
        multiply_tile(tile, thread);
    }
}

#pragma cuda
{% include "cuda/lines.cu" %}
{% include "cuda/warp_tile.cu" %}

using Packed = vec4<u32>;  // a chunk in bfloat16

static constexpr u32 STAGES = {{ stages }}, DEPTH = {{ depth }}, STAGE_CHUNKS = DEPTH / 8;
static constexpr u32 MULTIPLIERS = {{ 32 * warps }}, FETCHERS = {{ 32 * (fetch_warps or warps) }};
static constexpr bool HAS_FETCH_WARPS = {{ fetch_warps }};
{% if transposes %}
// The terms are the weights' rows. A segment goes on from the sums of the one before it.
static constexpr u32 FIRST_TERM = FIRST_ROW / 16 * 16, TERMS = FIRST_ROW + ROWS - FIRST_TERM;
static constexpr u32 X_CHUNKS = {{ (all_rows + 7) // 8 }};
using WeightLines = Lines<DEPTH, TILE_ROWS / 8, 1>;
{% else %}
static constexpr u32 FIRST_TERM = 0, TERMS = COLUMNS, X_CHUNKS = CHUNKS;
// A lane gets the sums of two rows that are 8 apart in its operand. To make those a pair, it reads every second line.
using WeightLines = Lines<TILE_ROWS, STAGE_CHUNKS, 2>;
{% endif %}
using XLines = Lines<TILE_TOKENS, STAGE_CHUNKS, 1>;
static constexpr u32 STEPS = (TERMS + DEPTH - 1) / DEPTH, STAGE_BYTES = WeightLines::BYTES + XLines::BYTES;

// The operands of a few instructions for each sum. One such part is loaded while the one before it is multiplied.
static constexpr u32 PART_LENGTH = clamp(8 / (ROW_TILES * TOKEN_TILES), 1u, DEPTH / 32), PARTS = DEPTH / 16 / PART_LENGTH;
struct Part {
    vec4<u32> weights[PART_LENGTH][ROW_TILES];
    vec4<u32> x[PART_LENGTH * TOKEN_TILES / 2];  // two operands in each
};

INLINE void fetch_weights(Tile tile, u32 step, u32 stage, u32 thread) {
    WeightLines::template each_piece<FETCHERS>(stage, thread, [&](u32 target, Piece own, Piece fixed) {
{% if transposes %}
        const u32 row = FIRST_TERM - FIRST_ROW + step * DEPTH + own.line, chunk = tile.first_row / 8 + own.chunk;
        const bool is_real = row + fixed.line < ROWS && chunk + fixed.chunk < CHUNKS;
{% else %}
        const u32 row = tile.first_row + own.line, chunk = step * STAGE_CHUNKS + own.chunk;
        const bool is_real = (ROWS % TILE_ROWS == 0 || row + fixed.line < ROWS) && chunk + fixed.chunk < CHUNKS;
{% endif %}
{% if format == "bf16" %}
        const Packed* source = weights.first + (i64(tile.expert * ROWS) + i32(row)) * CHUNKS + chunk;
        copy_async(target, source + (fixed.line * CHUNKS + fixed.chunk), is_real);
{% else %}
        const Chunk values = decode(load_weights(tile.expert, row + fixed.line, chunk + fixed.chunk));
        in_shared<Packed>(target) = is_real ? pack8xbf16(values.low, values.high) : Packed{};
{% endif %}
    });
}

INLINE void fetch_x(Tile tile, u32 step, u32 stage, u32 thread) {
    XLines::template each_piece<FETCHERS>(stage + WeightLines::BYTES, thread, [&](u32 target, Piece own, Piece fixed) {
        const u32 chunk = FIRST_TERM / 8 + step * STAGE_CHUNKS + own.chunk;
{% if tiling == "dense" %}
        const Packed* source = x.first + u64(tile.first_member + own.line) * X_CHUNKS + chunk + fixed.line * X_CHUNKS;
{% else %}
        const Packed* source = x.first + u64(x_row(tile, own.line + fixed.line)) * X_CHUNKS + chunk;
{% endif %}
        copy_async(target, source + fixed.chunk, own.line + fixed.line < tile.members && chunk + fixed.chunk < X_CHUNKS);
    });
}

static INLINE Part load_part(u32 stage, u32 part, u32 first_place, u32 first_row, u32 lane) {
    Part found;
    UNROLL for (u32 k = 0; k < PART_LENGTH; k++) {
        const u32 chunk = 2 * (part * PART_LENGTH + k);
        UNROLL for (u32 i = 0; i < ROW_TILES; i++) {
{% if transposes %}
            const Piece own{lane / 16 * 8 + lane % 8, first_row / 8 + lane / 8 % 2};
            found.weights[k][i] = load_transposed(WeightLines::address(stage, own, {8 * chunk, 2 * i}));
{% else %}
            const Piece own{first_row + lane % 8 * 2 + lane / 8 % 2, lane / 16};
            found.weights[k][i] = load_matrices(WeightLines::address(stage, own, {16 * i, chunk}));
{% endif %}
        }
        const Piece own = TOKEN_TILES > 1 ? Piece{first_place + lane / 16 * 8 + lane % 8, lane / 8 % 2} : Piece{first_place + lane % 8, lane / 8};
        UNROLL for (u32 j = k * TOKEN_TILES % 2; j < TOKEN_TILES; j += 2) {
            found.x[(k * TOKEN_TILES + j) / 2] = load_matrices(XLines::address(stage + WeightLines::BYTES, own, {8 * j, chunk}));
        }
    }
    return found;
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

INLINE void multiply_tile(Tile tile, u32 thread) {
    const bool fetches = !HAS_FETCH_WARPS || thread >= MULTIPLIERS, multiplies = !HAS_FETCH_WARPS || thread < MULTIPLIERS;
    const u32 fetcher = (thread - HAS_FETCH_WARPS * MULTIPLIERS) % FETCHERS, lane = thread % 32;
    const u32 first_row = thread / 32 % ROW_WARPS * WARP_ROWS, first_place = thread % MULTIPLIERS / 32 / ROW_WARPS * WARP_TOKENS;

    // Steps past the last are fetched as zeros, which keeps the loop free of branches.
    const u32 first_stage = shared_start(), last_stage = first_stage + (STAGES - 1) * STAGE_BYTES;
    _Pragma("unroll 1") for (u32 step = 0; fetches && step < STAGES - 1; step++) {
        fetch_weights(tile, step, first_stage + step * STAGE_BYTES, fetcher);
    }
{% if tiling == "dense" %}
    await_inputs();
{% endif %}
    _Pragma("unroll 1") for (u32 step = 0; step < STAGES - 1; step++) {
        if (fetches) fetch_x(tile, step, first_stage + step * STAGE_BYTES, fetcher);
        end_copy_group();
    }

    vec4<f32> sums[TOKEN_TILES][ROW_TILES];
    UNROLL for (u32 n = 0; n < TOKEN_TILES * ROW_TILES; n++) {
        sums[n / ROW_TILES][n % ROW_TILES] = sums_so_far(tile, first_place + n / ROW_TILES * 8, first_row + n % ROW_TILES * 16, lane);
    }
    await_copy_groups<STAGES - 2>();
    workgroupBarrier();
    Part parts[2];
    if (multiplies) parts[0] = load_part(first_stage, 0, first_place, first_row, lane);
    u32 stage = first_stage, free_stage = last_stage;
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            if (part == PARTS - 1) {
                await_copy_groups<STAGES - 2>();
                workgroupBarrier();
                free_stage = stage;
                stage = stage == last_stage ? first_stage : stage + STAGE_BYTES;
            }
            if (multiplies) {
                parts[(part + 1) % 2] = load_part(stage, (part + 1) % PARTS, first_place, first_row, lane);
                UNROLL for (u32 n = 0; n < PART_LENGTH * TOKEN_TILES; n++) {
                    const vec4<u32> both = parts[part % 2].x[n / 2];
                    UNROLL for (u32 i = 0; i < ROW_TILES; i++) {
                        const vec4<u32> rows = parts[part % 2].weights[n / TOKEN_TILES][i];
                        multiply_bf16(sums[n % TOKEN_TILES][i], rows, both[n % 2 * 2], both[n % 2 * 2 + 1]);
                    }
                }
            }
            if (fetches && part == 0) fetch_weights(tile, step + STAGES - 1, free_stage, fetcher);
            if (fetches && part == min(1u, PARTS - 2)) {
                fetch_x(tile, step + STAGES - 1, free_stage, fetcher);
                end_copy_group();
            }
        }
    }
    await_copy_groups<0>();
    if (multiplies) finish_warp(tile, first_place, first_row, lane, sums);
}
