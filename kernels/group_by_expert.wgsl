// Sorts a step's choices by expert, in one workgroup. The order within an expert is arbitrary:
// a matmul computes each member alone, so no result depends on it.
{% set threads = 256 %}
{% include "fragments/common.wgsl" %}
{% include "fragments/choices.wgsl" %}
{% include "fragments/groups.wgsl" %}

const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;
const TILE_TOKENS = {{ tile_tokens }}u;

{{ binding() }} var<storage, read_write> groups: Groups;

var<workgroup> counts: array<atomic<u32>, {{ experts }}>;
var<workgroup> next_places: array<atomic<u32>, {{ experts }}>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(local_invocation_index) thread: u32) {
    let members = batch.token_count * CHOSEN;
    for (var expert = thread; expert < EXPERTS; expert += {{ threads }}u) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var member = thread; member < members; member += {{ threads }}u) {
        atomicAdd(&counts[expert_of(member)], 1u);
    }
    workgroupBarrier();

    for (var expert = thread; expert < EXPERTS; expert += {{ threads }}u) {
        var first = 0u;
        var tile = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let count = atomicLoad(&counts[earlier]);
            first += count;
            tile += (count + TILE_TOKENS - 1u) / TILE_TOKENS;
        }
        atomicStore(&next_places[expert], first);
        let count = atomicLoad(&counts[expert]);
        for (var taken = 0u; taken < count; taken += TILE_TOKENS) {
            groups.tiles[tile] = Group(expert, first + taken, min(TILE_TOKENS, count - taken));
            tile++;
        }
        if expert == EXPERTS - 1u {
            groups.tile_count = tile;
        }
    }
    workgroupBarrier();

    for (var member = thread; member < members; member += {{ threads }}u) {
        groups.members[atomicAdd(&next_places[expert_of(member)], 1u)] = member;
    }
}
