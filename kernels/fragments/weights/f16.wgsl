alias StoredChunk = vec4<u32>;

fn decode(stored: StoredChunk) -> Chunk {
    return Chunk(
        vec4(unpack2x16float(stored.x), unpack2x16float(stored.y)),
        vec4(unpack2x16float(stored.z), unpack2x16float(stored.w)),
    );
}
