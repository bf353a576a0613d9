// Matrix multiplication in int8 on tensor cores, with the bits of int8_tiled_matmul.wgsl. One instruction gives the
// integer sums of a block. A stage is four blocks: x is copied as it lies, and the weights are unpacked on their way.
{% include "fragments/matmul.wgsl" %}
{% set threads = 32 * tile_tokens // warp_tokens * tile_rows // warp_rows %}

const DYNAMIC_BYTES = {{ 2 * (160 * tile_rows + 176 * tile_tokens) }}u;

@compute @workgroup_size({{ threads }})
fn main(workgroup: Workgroup, @builtin(local_invocation_index) thread: u32) {
    let tile = find_tile(group_index(workgroup));
    if tile.first_row < ROWS {
        multiply_tile(tile, thread);
    }
}

#pragma cuda
{% include "cuda/lines.cu" %}
{% include "cuda/warp_tile.cu" %}

static constexpr u32 THREADS = {{ threads }}, STEPS = ROW_BLOCKS / 4;
using WeightLines = Lines<TILE_ROWS, 8, 2>;
using XLines = Lines<TILE_TOKENS, 8, 1>;
// After the codes come the factors, two floats for a block: as [block][row], and as [token][block] with some padding.
static constexpr u32 X_CODES = WeightLines::BYTES, WEIGHT_FACTORS = X_CODES + XLines::BYTES;
static constexpr u32 X_FACTORS = WEIGHT_FACTORS + 32 * TILE_ROWS, TOKEN_BYTES = 48;
static constexpr u32 STAGE_BYTES = X_FACTORS + TOKEN_BYTES * TILE_TOKENS;

// A thread reads one chunk of four rows at a time, as they are stored.
static constexpr u32 PIECES = TILE_ROWS / 4 * 16, READS = (PIECES + THREADS - 1) / THREADS;
using Reads = array<array<StoredChunk, 4>, READS>;

INLINE Reads read_weights(Tile tile, u32 step, u32 thread) {
    Reads found;
    UNROLL for (u32 n = 0; n < READS; n++) {
        found[n] = load_quad(tile.expert, tile.first_row / 4 + thread / 16 + n * THREADS / 16, 16 * step + thread % 16);
    }
    return found;
}

INLINE void stage_weights(const Reads& stored, u32 stage, u32 thread) {
    if (THREADS > PIECES && thread >= PIECES) return;
    const u32 chunk = thread % 16, first_line = thread / 16 * 4;
    UNROLL for (u32 n = 0; n < 4 * READS; n++) {
        const u32 line = n / 4 * THREADS / 4 + n % 4;
        in_shared<vec2<u32>>(WeightLines::address(stage, {first_line, chunk / 2}, {line, 0}) + chunk % 2 * 8) = integers_of(stored[n / 4][n % 4]);
        if (chunk % {{ 2 if layouts[format].has_minimum or layouts[format].has_halves else 4 }} == 0) {
            const u32 place = 8 * (chunk / 4 * TILE_ROWS + first_line + line) + chunk % 4 * 2;
            in_shared<f32>(stage + WEIGHT_FACTORS + place) = part_factor(stored[n / 4][n % 4], chunk % 4);
        }
    }
}

INLINE void fetch_x(Tile tile, u32 step, u32 stage, u32 thread) {
    XLines::template each_piece<THREADS>(stage + X_CODES, thread, [&](u32 target, Piece own, Piece fixed) {
        copy_async(target, x.first + u64(x_row(tile, own.line + fixed.line)) * 2 * ROW_BLOCKS + 8 * step + own.chunk);
    });
    for (u32 piece = thread; piece < 2 * TILE_TOKENS; piece += THREADS) {
        const u32 pair = (x_row(tile, piece / 2) * ROW_BLOCKS + 4 * step) / 2 + piece % 2;
        copy_async(stage + X_FACTORS + piece / 2 * TOKEN_BYTES + piece % 2 * 16, x.first + 2 * ALL_BLOCKS + pair);
    }
    end_copy_group();
}

// Integer sums that start from ROUNDER's bits are ROUNDER more than themselves as floats, which spares a conversion.
// Its product with a factor is exact, since a factor has few bits.
static INLINE vec4<f32> shifted_sums(vec4<u32> rows, u32 early, u32 late) {
    vec4<i32> sums = vec4_of(bitcast<i32>(ROUNDER));
    multiply_int8(sums, rows, early, late);
    return bitcast<vec4<f32>>(sums);
}

// `factors` has both of each of a lane's two rows, and `code_sums` is for its two places.
INLINE vec4<f32> terms(vec4<u32> rows, vec4<f32> factors, u32 early, u32 late, vec2<f32> code_sums) {
    const vec4<f32> first = swizzle<0, 0, 2, 2>(factors), second = swizzle<1, 1, 3, 3>(factors);
{% if layouts[format].has_halves %}
    return fma(shifted_sums(rows, 0, late) - ROUNDER, second, fma(shifted_sums(rows, early, 0), first, first * -ROUNDER));
{% else %}
    const vec4<f32> found = fma(shifted_sums(rows, early, late), first, first * -ROUNDER);
    return {{ "fma(swizzle<0, 1, 0, 1>(code_sums), second, found)" if layouts[format].has_minimum else "found" }};
{% endif %}
}

INLINE void multiply_tile(Tile tile, u32 thread) {
    const u32 lane = thread % 32, first_row = thread / 32 % ROW_WARPS * WARP_ROWS, first_place = thread / 32 / ROW_WARPS * WARP_TOKENS;
    fetch_x(tile, 0, shared_start(), thread);
    stage_weights(read_weights(tile, 0, thread), shared_start(), thread);

    vec4<f32> totals[TOKEN_TILES][ROW_TILES] = {};
    _Pragma("unroll 1") for (u32 step = 0; step < STEPS; step++) {
        const u32 stage = shared_start() + step % 2 * STAGE_BYTES, other = shared_start() + (step + 1) % 2 * STAGE_BYTES;
        await_copy_groups<0>();
        workgroupBarrier();
        // The last step fetches itself again, which keeps the loop free of branches.
        fetch_x(tile, min(step + 1, STEPS - 1), other, thread);
        const Reads next = read_weights(tile, min(step + 1, STEPS - 1), thread);

        UNROLL for (u32 first_block = 0; first_block < 4; first_block += 2) {
            vec4<u32> rows[2][ROW_TILES];
            vec4<f32> factors[2][ROW_TILES];
            UNROLL for (u32 n = 0; n < 2 * ROW_TILES; n++) {
                const u32 block = first_block + n / ROW_TILES, i = n % ROW_TILES;
                rows[n / ROW_TILES][i] = load_matrices(WeightLines::address(stage, {first_row + lane % 8 * 2 + lane / 8 % 2, lane / 16}, {16 * i, 2 * block}));
                factors[n / ROW_TILES][i] = in_shared<vec4<f32>>(stage + WEIGHT_FACTORS + 8 * (block * TILE_ROWS + first_row + 16 * i + lane / 4 * 2));
            }
            UNROLL for (u32 j = 0; j < TOKEN_TILES; j++) {
                const vec4<u32> codes = load_matrices(XLines::address(stage + X_CODES, {first_place + lane % 8, lane / 8}, {8 * j, 2 * first_block}));
                const u32 place = stage + X_FACTORS + (first_place + 8 * j + lane % 4 * 2) * TOKEN_BYTES + 8 * first_block;
                const vec4<f32> even = in_shared<vec4<f32>>(place), odd = in_shared<vec4<f32>>(place + TOKEN_BYTES);
                UNROLL for (u32 n = 0; n < 2 * ROW_TILES; n++) {
                    const u32 k = n / ROW_TILES * 2, i = n % ROW_TILES;
                    const vec4<f32> found = terms(rows[k / 2][i], factors[k / 2][i], codes[k], codes[k + 1], {even[k + 1], odd[k + 1]});
                    totals[j][i] = fma(found, vec4<f32>{even[k], odd[k], even[k], odd[k]}, totals[j][i]);
                }
            }
        }
        stage_weights(next, other, thread);
    }
    await_copy_groups<0>();
    finish_warp(tile, first_place, first_row, lane, totals);
}
