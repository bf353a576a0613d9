// A warp's part of a matmul's tile, as the sums of instructions over eight places and sixteen rows.
static constexpr u32 WARP_TOKENS = {{ warp_tokens }}, WARP_ROWS = {{ warp_rows }}, ROW_WARPS = TILE_ROWS / WARP_ROWS;
static constexpr u32 ROW_TILES = WARP_ROWS / 16, TOKEN_TILES = WARP_TOKENS / 8;

// Without a check at each pair, an epilogue's reads can all be on their way at once.
template <bool IS_INSIDE> INLINE void finish_sums(Tile tile, u32 first_place, u32 first_row, u32 lane, vec4<f32> sums) {
    UNROLL for (u32 i = 0; i < 2; i++) {
{% if is_transposed is defined %}
        // Lanes that are 4 apart have the two rows of a pair. Each takes one of their two places.
        const u32 is_odd = lane / 4 % 2, place = first_place + lane % 4 * 2 + is_odd, row = first_row + 8 * i + lane / 8 * 2;
        const f32 own = is_odd ? sums[2 * i + 1] : sums[2 * i], other = swap_lanes(is_odd ? sums[2 * i] : sums[2 * i + 1], 4);
        const vec2<f32> pair{is_odd ? other : own, is_odd ? own : other};
{% else %}
        const u32 place = first_place + lane % 4 * 2 + i, row = first_row + lane / 4 * 2;
        const vec2<f32> pair{sums[i], sums[i + 2]};
{% endif %}
        IS_INSIDE ? store_pair(tile, place, row, pair) : finish_pair(tile, place, row, pair);
    }
}

INLINE void finish_warp(Tile tile, u32 first_place, u32 first_row, u32 lane, const vec4<f32> (&sums)[TOKEN_TILES][ROW_TILES]) {
    if (first_place >= tile.members) return;
    if (first_place + WARP_TOKENS <= tile.members && tile.first_row + first_row + WARP_ROWS <= OUTPUTS) {
        UNROLL for (u32 n = 0; n < TOKEN_TILES * ROW_TILES; n++) {
            finish_sums<true>(tile, first_place + n / ROW_TILES * 8, first_row + n % ROW_TILES * 16, lane, sums[n / ROW_TILES][n % ROW_TILES]);
        }
    } else {
        UNROLL for (u32 n = 0; n < TOKEN_TILES * ROW_TILES; n++) {
            finish_sums<false>(tile, first_place + n / ROW_TILES * 8, first_row + n % ROW_TILES * 16, lane, sums[n / ROW_TILES][n % ROW_TILES]);
        }
    }
}
