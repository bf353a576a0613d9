// The host dispatches for the most tiles that there could be.
{% include "fragments/groups.wgsl" %}

{{ binding() }} var<storage, read> groups: Groups;

fn find_tile(group: u32) -> Tile {
    let found = groups.tiles[group % groups.tile_count];
    return Tile(group / groups.tile_count * TILE_ROWS, found.expert, found.first_member, found.members);
}

fn out_row(tile: Tile, place: u32) -> u32 {
    return groups.members[tile.first_member + min(place, tile.members - 1u)];
}
