// A tile in shared memory, as lines of 16-byte chunks. An address has a thread's own part and a part that is fixed at
// compile time, with no bit in common. Kept apart, the first costs a few registers and the second nothing.
struct Piece {
    u32 line, chunk;
};

// The same chunk of eight lines that are SPACING apart lies in different banks.
template <u32 COUNT, u32 LENGTH, u32 SPACING> struct Lines {
    static constexpr u32 BYTES = 16 * COUNT * LENGTH, MIXED = min(LENGTH, 8u);

    static INLINE u32 address(u32 start, Piece own, Piece fixed) {
        const u32 first = start + 16 * (own.line * LENGTH + (own.chunk ^ own.line / SPACING % MIXED));
        return (first ^ 16 * ((fixed.chunk ^ fixed.line / SPACING) % MIXED)) + 16 * (fixed.line * LENGTH + fixed.chunk / MIXED * MIXED);
    }

    // Shares out all chunks among that many threads.
    template <u32 THREADS, class F> static INLINE void each_piece(u32 start, u32 thread, F fetch) {
        const Piece own{thread / LENGTH, thread % LENGTH};
        if (COUNT * LENGTH < THREADS && own.line >= COUNT) return;
        UNROLL for (u32 first = 0; first < COUNT * LENGTH; first += THREADS) {
            const Piece fixed{first / LENGTH, first % LENGTH};
            fetch(address(start, own, fixed), own, fixed);
        }
    }
};
