// The generated code uses these vectors, which have one lane for each env, and these fixed loops.
// The command line defines LANES and HALF_LANES, as the scratch memory is sized by them.
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "The compiler forces -ffast-math or -ffinite-math-only, under which NaN and infinity give wrong results."
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE static inline ALWAYS
#define OUTLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")

// Types. A mask is an i32 of 0 and -1. Lanes of 8 bytes take two registers, which compilers handle badly as one vector.

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = LANES> using Vector = typename VectorOf<T, N>::type;
template <class T> struct Pair { Vector<T, HALF_LANES> low, high; };
using f32 = Vector<float>;
using i32 = Vector<int32_t>;
using f64 = Pair<double>;
using i64 = Pair<int64_t>;

template <class To, class From> INLINE To bits(const From& from) { To to; memcpy(&to, &from, sizeof to); return to; }

#define CONVERT(x, T) __builtin_convertvector(x, Vector<T>)
template <class T> INLINE Vector<T> convert(f32 x) { return CONVERT(x, T); }
template <class T> INLINE Vector<T> convert(i32 x) { return CONVERT(x, T); }
template <class T, class U> INLINE Vector<T> convert(Pair<U> x) { return CONVERT(bits<Vector<U>>(x), T); }
template <class X> INLINE f32 to_f32(X x) { return convert<float>(x); }
template <class X> INLINE i32 to_i32(X x) { return convert<int32_t>(x); }
template <class X> INLINE f64 to_f64(X x) { return bits<f64>(convert<double>(x)); }
template <class X> INLINE i64 to_i64(X x) { return bits<i64>(convert<int64_t>(x)); }

INLINE f32 splat(float x) { return x - f32{}; }
INLINE i32 splat(int32_t x) { return x - i32{}; }
INLINE i32 splat(bool x) { return splat(-int32_t(x)); }
INLINE f64 splat(double x) { return {x - f64{}.low, x - f64{}.low}; }
INLINE i64 splat(int64_t x) { return {x - i64{}.low, x - i64{}.low}; }

#define ARITHMETIC(op) \
    template <class T> INLINE Pair<T> operator op(Pair<T> a, Pair<T> b) { return {a.low op b.low, a.high op b.high}; }
#define COMPARISON(op)                                                                     \
    template <class T> INLINE i32 operator op(Pair<T> a, Pair<T> b) {                      \
        return to_i32(i64{bits<decltype(i64::low)>(a.low op b.low), bits<decltype(i64::low)>(a.high op b.high)}); \
    }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^)
ARITHMETIC(<<) ARITHMETIC(>>)
COMPARISON(<) COMPARISON(<=) COMPARISON(>) COMPARISON(>=) COMPARISON(==) COMPARISON(!=)
template <class T> INLINE Pair<T> operator-(Pair<T> a) { return {-a.low, -a.high}; }
template <class T> INLINE Pair<T> operator~(Pair<T> a) { return {~a.low, ~a.high}; }

// Arithmetic. As in torch, NaN wins a maximum or a minimum.

template <class V> INLINE V where(i32 mask, V a, V b) { return mask ? a : b; }
template <class T> INLINE Pair<T> where(i32 mask, Pair<T> a, Pair<T> b) {
    i64 wide = to_i64(mask);
    return {wide.low ? a.low : b.low, wide.high ? a.high : b.high};
}
template <class V> INLINE V maximum(V a, V b) { return where(b != b, b, where(b > a, b, a)); }
template <class V> INLINE V minimum(V a, V b) { return where(b != b, b, where(b < a, b, a)); }

// A zero divisor, or the lowest integer divided by -1, would end the process. The recorder checks for zero itself.
template <class V> INLINE V quotient(V a, V b) {
    const V minus_one = ~V{};
    return where(b == minus_one, -a, a / where((b == V{}) | (b == minus_one), -minus_one, b));
}
// Keeps the low bits that fit into T.
template <class T> INLINE i32 wrap(i32 x) {
    constexpr int SPARE = 32 - 8 * sizeof(T);
    return T(-1) > 0 ? x & int32_t(T(-1)) : x << SPARE >> SPARE;
}

#define LANEWISE(V, T, name, function)                                            \
    INLINE V name(V x) {                                                          \
        auto lanes = bits<Vector<T>>(x);                                          \
        for (int i = 0; i < LANES; i++) lanes[i] = function(lanes[i]);            \
        return bits<V>(lanes);                                                    \
    }
#define LANEWISE_2(V, T, name, function)                                          \
    INLINE V name(V x, V y) {                                                     \
        auto lanes = bits<Vector<T>>(x), others = bits<Vector<T>>(y);             \
        for (int i = 0; i < LANES; i++) lanes[i] = function(lanes[i], others[i]); \
        return bits<V>(lanes);                                                    \
    }
#define PLAIN(name) LANEWISE(f32, float, name, name##f) LANEWISE(f64, double, name, name)
#define JOIN(a, b, c, d) a##b##c##d
#define NAME(a, b, c, d) JOIN(a, b, c, d)

#if LANES >= 8
// Sleef is torch's own vector maths, and is linked from it.
#define SLEEF(name, error, ...)                                                   \
    extern "C" f32 NAME(Sleef_##name, f, LANES, error)(__VA_ARGS__##32);          \
    extern "C" decltype(f64::low) NAME(Sleef_##name, d, HALF_LANES, error)(__VA_ARGS__##64);
#define one_32 f32
#define one_64 decltype(f64::low)
#define two_32 one_32, one_32
#define two_64 one_64, one_64
#define FUNCTION(name, error)                                                     \
    SLEEF(name, error, one_)                                                      \
    INLINE f32 name(f32 x) { return NAME(Sleef_##name, f, LANES, error)(x); }     \
    INLINE f64 name(f64 x) {                                                      \
        auto half = NAME(Sleef_##name, d, HALF_LANES, error);                     \
        return {half(x.low), half(x.high)};                                       \
    }
#define FUNCTION_2(name, error)                                                   \
    SLEEF(name, error, two_)                                                      \
    INLINE f32 name(f32 x, f32 y) { return NAME(Sleef_##name, f, LANES, error)(x, y); } \
    INLINE f64 name(f64 x, f64 y) {                                               \
        auto half = NAME(Sleef_##name, d, HALF_LANES, error);                     \
        return {half(x.low, y.low), half(x.high, y.high)};                        \
    }
// These two instructions are spelt out because <immintrin.h> takes longer to compile than a small step does.
INLINE f32 fused_multiply_add(f32 a, f32 b, f32 c) { asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }
INLINE f32 sqrt(f32 x) { asm("vsqrtps %0, %0" : "+v"(x)); return x; }
LANEWISE(f64, double, sqrt, sqrt)
#else
#define FUNCTION(name, error) PLAIN(name)
#define FUNCTION_2(name, error) LANEWISE_2(f32, float, name, name##f) LANEWISE_2(f64, double, name, name)
INLINE f32 fused_multiply_add(f32 a, f32 b, f32 c) { return a * b + c; }
PLAIN(sqrt)
#endif

PLAIN(floor) PLAIN(ceil) PLAIN(trunc) PLAIN(nearbyint)
FUNCTION(exp, _u10) FUNCTION(expm1, _u10) FUNCTION(log, _u10) FUNCTION(log1p, _u10) FUNCTION(erf, _u10)
FUNCTION(sin, _u35) FUNCTION(cos, _u35) FUNCTION(tan, _u10) FUNCTION(asin, _u10) FUNCTION(acos, _u10)
FUNCTION(atan, _u10) FUNCTION_2(atan2, _u10) FUNCTION_2(pow, _u10) FUNCTION_2(fmod, )
LANEWISE(f64, double, tanh, tanh)

// Sleef's tanh takes longer than the layers of a small network. This one writes exp(2|x|) as 2^n * exp(2h) for a small h,
// and exp(2h) as (q + p) / (q - p), where p / q is a Padé approximant of tanh(h). Away from zero it computes the
// distance from 1, because a squashed log-probability depends on that distance.
INLINE f32 tanh(f32 x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // Adding this leaves the biased exponent of 2^n in the lowest bits.
    const i32 sign = bits<i32>(x) & INT32_MIN;
    f32 size = bits<f32>(bits<i32>(x) ^ sign), rounded = fused_multiply_add(size, splat(2.88539008f), splat(ROUNDER));
    f32 h = fused_multiply_add(rounded - ROUNDER, splat(-0.346573590f), size), power = bits<f32>(bits<i32>(rounded) << 23);
    f32 p = h * (h * h + 15), q = fused_multiply_add(h * h, splat(6.f), splat(15.f));
    f32 from_zero = fused_multiply_add(power - 1, q + p, p + p), from_one = (q - p) * 2;
    f32 ratio = where(size > 0.55f, from_one, from_zero) / (from_zero + from_one);
    return bits<f32>(bits<i32>(where(size > 10, splat(1.f), where(size > 0.55f, 1 - ratio, ratio))) | sign);
}

// Memory. N lanes are STRIDE elements apart. 8-bit types are converted by way of 16 bits, which compiles better.

INLINE f32 widen(const Vector<float>& x) { return x; }
INLINE i32 widen(const Vector<int32_t>& x) { return x; }
INLINE f64 widen(const Vector<double>& x) { return bits<f64>(x); }
INLINE i64 widen(const Vector<int64_t>& x) { return bits<i64>(x); }
INLINE i32 widen(const Vector<int16_t>& x) { return CONVERT(x, int32_t); }
INLINE i32 widen(const Vector<int8_t>& x) { return widen(CONVERT(x, int16_t)); }
INLINE i32 widen(const Vector<uint8_t>& x) { return widen(CONVERT(x, int16_t)); }

template <int N, int64_t STRIDE, class T> INLINE auto load(const T* from) {
    if constexpr (STRIDE == 0) return splat(*from);
    else {
        Vector<T> lanes = {};
        if constexpr (STRIDE == 1) memcpy(&lanes, from, N * sizeof(T));
        else UNROLLED for (int i = 0; i < N; i++) lanes[i] = from[i * STRIDE];
        return widen(lanes);
    }
}
template <int N, int64_t STRIDE> INLINE i32 load(const bool* from) { return load<N, STRIDE>((const uint8_t*)from) != 0; }

template <int N, int64_t STRIDE, class T, class V> INLINE void store(T* to, V x) {
    Vector<T> lanes;
    if constexpr (sizeof(T) < 4) lanes = CONVERT(CONVERT(x, int16_t), T);
    else lanes = bits<Vector<T>>(x);
    if constexpr (STRIDE == 1) memcpy(to, &lanes, N * sizeof(T));
    else UNROLLED for (int i = 0; i < N; i++) to[i * STRIDE] = lanes[i];
}
template <int N, int64_t STRIDE> INLINE void store(bool* to, i32 mask) { store<N, STRIDE>((uint8_t*)to, -mask); }

// These are for lanes that are not adjacent in memory. They are too much code to inline at each use.
template <int N, int64_t STRIDE, class T> OUTLINE auto load_lanes(const T* from) { return load<N, STRIDE>(from); }
template <int N, int64_t STRIDE, class T, class V> OUTLINE void store_lanes(T* to, V x) { store<N, STRIDE>(to, x); }

template <int N, int64_t STRIDE, class T> OUTLINE auto gather(const T* from, i32 offsets) {
    Vector<T> lanes = {};
    UNROLLED for (int i = 0; i < N; i++) lanes[i] = from[i * STRIDE + offsets[i]];
    return widen(lanes);
}
template <int N, int64_t STRIDE> INLINE i32 gather(const bool* from, i32 offsets) {
    return gather<N, STRIDE>((const uint8_t*)from, offsets) != 0;
}

// Work across lanes.

// A tile starts at the env `lane`. The last tile overlaps the one before it in its first `repeated` lanes.
struct Tile { int64_t lane; int32_t repeated, thread; };

template <int64_t LENGTH> INLINE Tile tile_at(int64_t number, int32_t thread) {
    int64_t lane = number * LANES, last = LENGTH > LANES ? LENGTH - LANES : 0;
    return LENGTH % LANES == 0 || lane <= last ? Tile{lane, 0, thread} : Tile{last, int32_t(lane - last), thread};
}
#define TILES(length) ((length + LANES - 1) / LANES)
#define FOR_TILES(length, thread, threads)                                                            \
    for (int64_t t = thread * TILES(length) / threads; t < (thread + 1) * TILES(length) / threads; t++) \
        if (Tile tile = tile_at<length>(t, thread); true)

INLINE i32 lane_numbers() {
    i32 numbers;
    UNROLLED for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}
template <int N> INLINE i32 is_new(Tile tile) { return (lane_numbers() >= tile.repeated) & (lane_numbers() < N); }

template <int64_t ROWS, int64_t LENGTH, class T, class V, class Combine>
OUTLINE void reduce_rows(T* to, const T* from, V identity, Combine combine) {
    for (int64_t row = 0; row < ROWS; row++, from += LENGTH) {
        V total = identity;
        for (int64_t i = 0; i + LANES <= LENGTH; i += LANES) total = combine(total, load<LANES, 1>(from + i));
        T lanes[LANES];
        store<LANES, 1>(lanes, total);
        total = identity;
        for (int i = 0; i < LANES; i++) total = combine(total, load<1, 0>(lanes + i));
        for (int64_t i = LENGTH - LENGTH % LANES; i < LENGTH; i++) total = combine(total, load<1, 0>(from + i));
        store<1, 1>(to + row, total);
    }
}

template <int64_t ROWS, int64_t LENGTH, class T> OUTLINE void cumsum_rows(T* to, const T* from) {
    for (int64_t row = 0; row < ROWS * LENGTH; row += LENGTH) {
        T total = 0;
        for (int64_t i = row; i < row + LENGTH; i++) to[i] = total += from[i];
    }
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

// Transposes a block. Processors shuffle fastest within 16 bytes, which hold PART elements, or by whole 16 bytes.
template <int SIDE, int N, class V, int... I> INLINE void swap_corners(V (&rows)[N], std::integer_sequence<int, I...> lanes) {
    if constexpr (SIDE < N) {
        UNROLLED for (int i = 0; i < N; i++)
            if (V a = rows[i], b = rows[i | SIDE]; !(i & SIDE)) {
                rows[i] = SHUFFLE(a, b, (I & SIDE ? N + I - SIDE : I)...);
                rows[i | SIDE] = SHUFFLE(a, b, (I & SIDE ? N + I : I + SIDE)...);
            }
        swap_corners<2 * SIDE>(rows, lanes);
    }
}
template <int N, class V, int... I> INLINE void transpose_block(V (&rows)[N], std::integer_sequence<int, I...> lanes) {
    constexpr int PART = 16 * N / sizeof(V), HALF = PART / 2;
    UNROLLED for (int side = PART; side > 1; side /= 2) {  // Interleaving this often transposes each square of PART.
        V mixed[N];
        UNROLLED for (int i = 0; i < N; i += 2) {
            V a = rows[i - i % PART / 2], b = rows[i - i % PART / 2 + HALF];
            mixed[i] = SHUFFLE(a, b, (I - I % PART + I % PART / 2 + I % 2 * N)...);
            mixed[i + 1] = SHUFFLE(a, b, (I - I % PART + I % PART / 2 + I % 2 * N + HALF)...);
        }
        UNROLLED for (int i = 0; i < N; i++) rows[i] = mixed[i];
    }
    swap_corners<PART>(rows, lanes);
}
template <int N, class V> INLINE void transpose_block(V (&rows)[N]) {
    transpose_block(rows, std::make_integer_sequence<int, N>());
}

// Calls store(i, x), where each lane of x is element i of the row at that lane's offset. A row has at least LANES floats.
template <int64_t LENGTH, int N, class Store> OUTLINE void gather_rows(const float* from, i32 offsets, Store store) {
    for (int64_t next = 0; next < LENGTH; next += LANES) {
        int64_t first = next + LANES < LENGTH ? next : LENGTH - LANES;
        f32 block[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = load<LANES, 1>(from + offsets[i < N ? i : 0] + first);
        transpose_block(block);
        UNROLLED for (int i = 0; i < LANES; i++) store(first + i, block[i]);
    }
}

template <int... I> INLINE void store_pairs(float* to, f32 a, f32 b, std::integer_sequence<int, I...>) {
    store<LANES, 1>(to, SHUFFLE(a, b, (I / 2 + I % 2 * LANES)...));
    store<LANES, 1>(to + LANES, SHUFFLE(a, b, (LANES / 2 + I / 2 + I % 2 * LANES)...));
}

// Element i of each lane's row is given(i). The rows follow each other, and have 2 floats or at least LANES.
template <int64_t LENGTH, class Given> OUTLINE void store_rows(float* to, Given given) {
    if constexpr (LENGTH == 2) store_pairs(to, given(0), given(1), std::make_integer_sequence<int, LANES>());
    else for (int64_t next = 0; next < LENGTH; next += LANES) {
        int64_t first = next + LANES < LENGTH ? next : LENGTH - LANES;
        f32 block[LANES];
        for (int i = 0; i < LANES; i++) block[i] = given(first + i);
        transpose_block(block);
        UNROLLED for (int i = 0; i < LANES; i++) store<LANES, 1>(to + i * LENGTH + first, block[i]);
    }
}

// Loads every second float, such as the x of each position. The two loads overlap, so that neither reads too far.
template <int... I> INLINE f32 load_alternate(const float* from, std::integer_sequence<int, I...>) {
    f32 a = load<LANES, 1>(from), b = load<LANES, 1>(from + LANES - 1);
    return SHUFFLE(a, b, (2 * I + (2 * I >= LANES))...);
}
INLINE f32 load_alternate(const float* from) { return load_alternate(from, std::make_integer_sequence<int, LANES>()); }
