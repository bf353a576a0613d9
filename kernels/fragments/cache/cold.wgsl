// The cold tier. A slot holds each head's key and then any value, in words. Integer codes lie lowest first,
// and are followed by their scale.
const COLD_HEAD_WORDS = {{ cold_halves | sum(attribute=1) }}u;

fn cold_start(slot: u32, kv_head: u32) -> u32 {
    return (slot * KV_HEADS + kv_head) * COLD_HEAD_WORDS;
}
