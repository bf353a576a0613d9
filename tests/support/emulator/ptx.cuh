// Stands in for kernels/cuda/ptx.cuh, by the layouts in NVIDIA's manual for PTX.
alignas(128) static unsigned char dynamic_shared[1 << 18];

namespace wgsl {

INLINE f32 from_f16(u32 bits) { return bitcast<_Float16>((unsigned short)bits); }
INLINE f32 from_bf16(u32 bits) { return bitcast<f32>(bits << 16); }
INLINE u32 to_bf16(f32 x) { const u32 bits = bitcast<u32>(x); return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; }
INLINE vec2<f32> unpack2x16float(u32 pair) { return {from_f16(pair), from_f16(pair >> 16)}; }
INLINE u32 pack2x16float(vec2<f32> v) { return bitcast<unsigned short>(_Float16(v.x)) | u32(bitcast<unsigned short>(_Float16(v.y))) << 16; }
INLINE u32 pack2xbf16(f32 low, f32 high) { return to_bf16(low) | to_bf16(high) << 16; }
INLINE void allow_next() {}
INLINE u32 await_previous(u32 zero) { return zero; }
INLINE f32 quick_exp2(f32 x) { return exp2f(x); }

// Each lane of the warp gets what all of them gave.
template <class T> INLINE array<T, 32> exchange(T own) {
    static array<T, 32> given[32];
    given[threadIdx.x / 32][threadIdx.x % 32] = own;
    meet(threadIdx.x / 32);
    const auto all = given[threadIdx.x / 32];
    meet(threadIdx.x / 32);
    return all;
}
INLINE f32 swap_lanes(f32 value, u32 bits) { return exchange(value)[threadIdx.x % 32 ^ bits]; }

INLINE u32 shared_start() { return 0; }
template <class T> INLINE T& in_shared(u32 address) { return *(T*)(dynamic_shared + address); }

// A copy lands as late as it may, so a missing wait shows.
INLINE void copy_async(u32 target, const void* source, bool is_real = true) {
    copies[threadIdx.x].push_back({dynamic_shared + target, is_real ? source : nullptr, groups[threadIdx.x]});
}
INLINE void end_copy_group() { groups[threadIdx.x]++; }
template <int PENDING> INLINE void await_copy_groups() {
    auto& own = copies[threadIdx.x];
    for (; !own.empty() && own.front().group + PENDING < groups[threadIdx.x]; own.pop_front()) {
        if (own.front().source) memcpy(own.front().target, own.front().source, 16);
        else memset(own.front().target, 0, 16);
    }
}

INLINE vec4<u32> load_matrices(u32 row, bool transposes = false) {
    const auto rows = exchange((const unsigned short*)(dynamic_shared + row));
    vec4<u32> parts{};
    for (u32 i = 0; i < 8; i++) {
        const u32 line = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        parts[i / 2] |= u32(transposes ? rows[i / 2 * 8 + column][line] : rows[i / 2 * 8 + line][column]) << i % 2 * 16;
    }
    return parts;
}
INLINE vec4<u32> load_transposed(u32 row) { return load_matrices(row, true); }

template <u32 BITS, class T, class F> INLINE void multiply(vec4<T>& sums, vec4<u32> own_a, vec2<u32> own_b, F value) {
    const auto a = exchange(own_a);
    const auto b = exchange(own_b);
    for (u32 i = 0; i < 4; i++) {
        const u32 row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        f64 sum = sums[i];
        for (u32 word = 0; word < 8; word++) {
            for (u32 shift = 0; shift < 32; shift += BITS) {
                sum += f64(value(a[4 * row + word % 4][word / 4 * 2 + i / 2] >> shift)) * value(b[4 * column + word % 4][word / 4] >> shift);
            }
        }
        sums[i] = sum;
    }
}
INLINE void multiply_bf16(vec4<f32>& sums, vec4<u32> a, u32 low, u32 high) { multiply<16>(sums, a, {low, high}, from_bf16); }
INLINE void multiply_f16(vec4<f32>& sums, vec4<u32> a, u32 low, u32 high) { multiply<16>(sums, a, {low, high}, from_f16); }
INLINE void multiply_int8(vec4<i32>& sums, vec4<u32> a, u32 low, u32 high) {
    multiply<8>(sums, a, {low, high}, [](u32 bits) { return (signed char)bits; });
}

}  // namespace wgsl
