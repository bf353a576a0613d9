// The LoRA updates of one matmul, B (A x). Offsets and ranks count vec4s, and ranks are padded to four of those.
// The buffer has an Entry for each adaptation, then each token's A x as [projection][rank], and then for each
// adaptation its A as [projection][rank][column] and its B as [row][rank].
{{ binding() }} var<storage, {{ updates_access }}> updates: array<vec4<u32>>;

const PROJECTIONS = {{ update_parts | length }}u;

struct Entry {
    rank: u32,
    a_start: u32,
    low_start: u32,
    low_stride: u32,
}

// A token without an adapter has rank 0.
fn entry_of(token: u32) -> Entry {
    let adaptation = batch.tokens[token].adaptation;
{% if only_entry %}
    // A constant, since everything else would have to wait for a read of it.
    let words = vec4<u32>{{ only_entry }};
{% else %}
    let words = updates[select(adaptation, 0u, adaptation == NOWHERE)];
{% endif %}
    return Entry(select(words.x, 0u, adaptation == NOWHERE), words.y, words.z, words.w);
}

fn update_quad(index: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(updates[index]);
}
