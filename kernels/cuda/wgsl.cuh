// WGSL's types and built-in functions, for what backends/gpu/cuda/translate.py emits.
//
// Of WGSL's guarantees, indices are clamped, shifts are masked, a division by zero is defined, and variables start as
// zeros. Workgroup memory is not zeroed: llvmpipe does not do that either, so no kernel relies on it.
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

namespace wgsl {

using u32 = unsigned int;
using i32 = int;
using f32 = float;
using u64 = unsigned long long;
using i64 = long long;
using f64 = double;
template <class T> using atomic = T;

template <class T, int N> struct vec;
template <class T> struct alignas(2 * sizeof(T)) vec<T, 2> {
    T x, y;
    INLINE constexpr T& operator[](u32 i) { return i == 0 ? x : y; }
    INLINE constexpr T operator[](u32 i) const { return i == 0 ? x : y; }
};
template <class T> struct alignas(4 * sizeof(T)) vec<T, 3> {
    T x, y, z;
    INLINE constexpr T& operator[](u32 i) { return i == 0 ? x : i == 1 ? y : z; }
    INLINE constexpr T operator[](u32 i) const { return i == 0 ? x : i == 1 ? y : z; }
};
template <class T> struct alignas(4 * sizeof(T)) vec<T, 4> {
    T x, y, z, w;
    INLINE constexpr T& operator[](u32 i) { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
    INLINE constexpr T operator[](u32 i) const { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
};
template <class T> using vec2 = vec<T, 2>;
template <class T> using vec3 = vec<T, 3>;
template <class T> using vec4 = vec<T, 4>;

template <class T, u32 N> struct array {
    T items[N];
    INLINE constexpr T& operator[](u32 i) { return items[i < N ? i : N - 1]; }
    INLINE constexpr const T& operator[](u32 i) const { return items[i < N ? i : N - 1]; }
};

// Marks where an array that fills the rest of a binding begins. It is read through a `view`.
template <class T> struct unsized { T first; };
template <class T> struct view {
    T* first;
    u32 last;
    INLINE view(const char* start, u64 bytes) : first((T*)start), last(bytes / sizeof(T) - 1) {}
    INLINE T& operator[](u32 i) const { return first[i < last ? i : last]; }
};
template <class T> INLINE u32 arrayLength(const view<T>* items) { return items->last + 1; }

// A scalar has no width, and stands for each component of the vectors beside it.
template <class T> constexpr int width_of = 0;
template <class T, int N> constexpr int width_of<vec<T, N>> = N;
template <class... A> constexpr int width = (width_of<A> | ... | 0);

template <class T> INLINE constexpr auto part(T value, u32 i) {
    if constexpr (width<T>) return +value[i];
    else return value;
}

template <class F, class... A> INLINE constexpr auto map(F f, A... values) {
    using Result = vec<decltype(f(part(values, 0)...)), width<A...>>;
    if constexpr (width<A...> == 2) return Result{f(part(values, 0)...), f(part(values, 1)...)};
    else if constexpr (width<A...> == 3) return Result{f(part(values, 0)...), f(part(values, 1)...), f(part(values, 2)...)};
    else return Result{f(part(values, 0)...), f(part(values, 1)...), f(part(values, 2)...), f(part(values, 3)...)};
}

#define VECTOR_OPERATOR(op) \
    template <class A, class B> requires(width<A, B> > 0) INLINE constexpr auto operator op(A a, B b) { \
        return map([](auto left, auto right) { return left op right; }, a, b); \
    }
VECTOR_OPERATOR(+) VECTOR_OPERATOR(-) VECTOR_OPERATOR(*) VECTOR_OPERATOR(&) VECTOR_OPERATOR(|) VECTOR_OPERATOR(^)
VECTOR_OPERATOR(<) VECTOR_OPERATOR(>) VECTOR_OPERATOR(<=) VECTOR_OPERATOR(>=) VECTOR_OPERATOR(==) VECTOR_OPERATOR(!=)
template <class T, int N> INLINE constexpr auto operator-(vec<T, N> a) { return map([](auto each) { return -each; }, a); }
template <class T, int N> INLINE constexpr auto operator~(vec<T, N> a) { return map([](auto each) { return ~each; }, a); }
template <class T, int N> INLINE constexpr auto operator!(vec<T, N> a) { return map([](auto each) { return !each; }, a); }

// Component i of all the arguments in a row.
template <class T, class A, class... Rest> INLINE constexpr T component(u32 i, A first, Rest... rest) {
    constexpr u32 count = width<A> ? width<A> : 1;
    if constexpr (sizeof...(Rest)) return i < count ? T(part(first, i)) : component<T>(i - count, rest...);
    else return T(part(first, i));
}

// A constructor of any type.
template <class T, class... A> INLINE constexpr T make(A... values) {
    if constexpr (sizeof...(A) && width<T>) {
        T result{};
        UNROLL for (u32 i = 0; i < width<T>; i++) result[i] = component<decltype(result.x)>(i, values...);
        return result;
    } else {
        return T(values...);
    }
}
template <class... A> INLINE constexpr auto vec2_of(A... values) { return make<vec2<decltype((part(values, 0) + ...))>>(values...); }
template <class... A> INLINE constexpr auto vec3_of(A... values) { return make<vec3<decltype((part(values, 0) + ...))>>(values...); }
template <class... A> INLINE constexpr auto vec4_of(A... values) { return make<vec4<decltype((part(values, 0) + ...))>>(values...); }
template <class T, class... A> INLINE constexpr auto array_of(T first, A... rest) { return array<T, 1 + sizeof...(A)>{{first, T(rest)...}}; }
template <u32... I, class T, int N> INLINE constexpr auto swizzle(vec<T, N> value) { return vec<T, sizeof...(I)>{value[I]...}; }

template <class T, class S> INLINE T bitcast(S value) {
    static_assert(sizeof(T) == sizeof(S));
    T result;
    memcpy(&result, &value, sizeof(T));
    return result;
}

// A function of scalars, and the same for each component of vectors.
#define SCALARS template <class A, class B> requires(width<A, B> == 0) INLINE constexpr auto
#define COMPONENTWISE(name) \
    template <class... A> requires(width<A...> > 0) INLINE constexpr auto name(A... values) { \
        return map([](auto... each) { return name(each...); }, values...); \
    }
#define OF_FLOATS(name, value) INLINE f32 name(f32 a) { return value; } COMPONENTWISE(name)

SCALARS shift_left(A a, B b) { return a << (b & (8 * sizeof(A) - 1)); } COMPONENTWISE(shift_left)
SCALARS shift_right(A a, B b) { return a >> (b & (8 * sizeof(A) - 1)); } COMPONENTWISE(shift_right)
SCALARS quotient(A a, B b) { return a / (b || decltype(a / b)(0.5) ? b : 1); } COMPONENTWISE(quotient)
SCALARS remainder(A a, B b) { return a % (b ? b : 1); } COMPONENTWISE(remainder)
SCALARS select(A a, B b, bool is_b) { return is_b ? b : a; } COMPONENTWISE(select)
INLINE f32 min(f32 a, f32 b) { return fminf(a, b); }
INLINE f32 max(f32 a, f32 b) { return fmaxf(a, b); }
SCALARS min(A a, B b) { return a < b ? a : b; } COMPONENTWISE(min)
SCALARS max(A a, B b) { return a > b ? a : b; } COMPONENTWISE(max)
template <class A, class B, class C> INLINE constexpr auto clamp(A a, B low, C high) { return min(max(a, low), high); }
INLINE f32 fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); } COMPONENTWISE(fma)
INLINE f64 abs(f64 a) { return fabs(a); }
OF_FLOATS(abs, fabsf(a))
OF_FLOATS(ceil, ceilf(a))
OF_FLOATS(floor, floorf(a))
OF_FLOATS(round, rintf(a))
OF_FLOATS(sign, f32((a > 0) - (a < 0)))
template <class T, int N> INLINE bool any(vec<T, N> a) { return a[0] || a[1] || a[2] || a[3]; }
template <class T, int N> INLINE bool all(vec<T, N> a) { return a[0] && a[1] && a[2] && a[3]; }
INLINE u32 firstLeadingBit(u32 a) { return 31 - __clz(a); }
INLINE i32 dot4I8Packed(u32 a, u32 b) { return __dp4a(i32(a), i32(b), 0); }

INLINE u32 atomicAdd(u32* place, u32 value) { return ::atomicAdd(place, value); }
INLINE u32 atomicLoad(const u32* place) { return *(const volatile u32*)place; }
INLINE void atomicStore(u32* place, u32 value) { *(volatile u32*)place = value; }
INLINE void workgroupBarrier() { __syncthreads(); }

}  // namespace wgsl

#include "ptx.cuh"

namespace wgsl {

// WGSL has no bfloat16. Kernels use these only to store the input of a matmul on tensor cores.
struct bf16 {
    unsigned short bits;
    INLINE explicit bf16(f32 value) : bits(pack2xbf16(value, 0)) {}
};
INLINE vec2<u32> pack4xbf16(vec4<f32> values) { return {pack2xbf16(values.x, values.y), pack2xbf16(values.z, values.w)}; }
INLINE vec4<u32> pack8xbf16(vec4<f32> low, vec4<f32> high) { return vec4_of(pack4xbf16(low), pack4xbf16(high)); }

}  // namespace wgsl
