alias StoredChunk = Chunk;

fn decode(stored: StoredChunk) -> Chunk {
    return stored;
}
