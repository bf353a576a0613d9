// A step's (token, expert) pairs, sorted by expert and cut into tiles.
struct Group {
    expert: u32,
    first_member: u32,
    members: u32,
}

struct Groups {
    tile_count: u32,
    tiles: array<Group, {{ batch.rows * chosen }}>,
    members: array<u32, {{ batch.rows * chosen }}>,
}
