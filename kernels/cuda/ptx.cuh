// Every instruction that is written as PTX. Those for tensor cores and asynchronous copies need Ampere or later.
extern __shared__ __align__(128) unsigned char dynamic_shared[];

namespace wgsl {

INLINE vec2<f32> unpack2x16float(u32 pair) {
    vec2<f32> values;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y) : "r"(pair));
    return values;
}

INLINE u32 pack2x16float(vec2<f32> values) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(values.x), "f"(values.y));
#else
    asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(pair) : "f"(values.x), "f"(values.y));
#endif
    return pair;
}

INLINE u32 pack2xbf16(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// From Hopper on, a kernel may start while the one before it runs. It must wait before it touches what that touches.
INLINE void allow_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns zero, which is added to each address. A compiler could otherwise move a read-only load ahead of the wait.
INLINE u32 await_previous(u32 opaque_zero) {
    u32 time = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; mov.u32 %0, %%clock;" : "=r"(time) : : "memory");
#endif
    return time & opaque_zero;
}

INLINE f32 quick_exp2(f32 x) {
    f32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// That of the thread whose lane differs in those bits.
INLINE f32 swap_lanes(f32 value, u32 bits) { return __shfl_xor_sync(0xffffffffu, value, bits); }

// The functions below take addresses in shared memory, counted in bytes from this one.
INLINE u32 shared_start() { return __cvta_generic_to_shared(dynamic_shared); }

template <class T> INLINE T& in_shared(u32 address) { return *(T*)(dynamic_shared + (address - shared_start())); }

// Starts to copy 16 bytes to shared memory, or to write zeros there without reading the source.
INLINE void copy_async(u32 target, const void* source, bool is_real = true) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" : : "r"(target), "l"(source), "r"(is_real ? 16 : 0));
}

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;"); }

// For all of this thread's groups but the newest few.
template <int PENDING> INLINE void await_copy_groups() { asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory"); }

// Four matrices of 8 x 8 halves. Each eight lanes give the rows of one, and a lane gets two neighbours from each.
#define LOAD_MATRICES(name, modifier) \
    INLINE vec4<u32> name(u32 row) { \
        vec4<u32> parts; \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(parts.x), "=r"(parts.y), "=r"(parts.z), "=r"(parts.w) \
                     : "r"(row)); \
        return parts; \
    }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_transposed, ".trans")

// sums += a b, for a of 16 rows and b of 8 columns. A lane has rows lane / 4 and 8 more, at two columns from lane % 4 * 2.
#define MULTIPLY(name, shape_and_types, T, constraint) \
    INLINE void name(vec4<T>& sums, vec4<u32> a, u32 b_low, u32 b_high) { \
        asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
            : "=" constraint(sums.x), "=" constraint(sums.y), "=" constraint(sums.z), "=" constraint(sums.w) \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high), \
              constraint(sums.x), constraint(sums.y), constraint(sums.z), constraint(sums.w)); \
    }
MULTIPLY(multiply_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32", f32, "f")
MULTIPLY(multiply_f16, "m16n8k16.row.col.f32.f16.f16.f32", f32, "f")
MULTIPLY(multiply_int8, "m16n8k32.row.col.s32.s8.s8.s32", i32, "r")

}  // namespace wgsl
