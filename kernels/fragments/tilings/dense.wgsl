fn find_tile(group: u32) -> Tile {
    let tokens = batch.{{ "token_count" if axis == "tokens" else "output_count" }};
    let tiles = {{ "1u" if most_tokens <= tile_tokens else "(tokens + TILE_TOKENS - 1u) / TILE_TOKENS" }};
    let first = group % tiles * TILE_TOKENS;
    return Tile(group / tiles * TILE_ROWS, 0u, first, tokens - first);
}

fn out_row(tile: Tile, place: u32) -> u32 {
    return min(tile.first_member + place, {{ batch[axis] - 1 }}u);
}
