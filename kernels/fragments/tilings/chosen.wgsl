// A tile is one choice of one token, so nothing needs to be grouped.
{% include "fragments/choices.wgsl" %}

fn find_tile(group: u32) -> Tile {
    let members = batch.token_count * CHOSEN;
    return Tile(group / members * TILE_ROWS, expert_of(group % members), group % members, 1u);
}

fn out_row(tile: Tile, place: u32) -> u32 {
    return tile.first_member;
}
