/* One SIMD register of `real`: 64 bytes with AVX-512, 32 with AVX2, else 16 (NEON, SSE2). These are
 * GCC vector types, so + - * /, comparisons and v[lane] work on them, and a scalar operand stands
 * for every lane. A build may set VEC_BYTES itself, to run the code of one width on a CPU of
 * another. So a choice of sizes tests VEC_BYTES, and an intrinsic tests VEC_AVX512 or VEC_AVX2. */
#ifndef PK_VEC_H
#define PK_VEC_H

#include <string.h>

#include "real.h"

#if defined(VEC_BYTES)
#elif defined(__AVX512F__)
#define VEC_BYTES 64
#elif defined(__AVX2__)
#define VEC_BYTES 32
#else
#define VEC_BYTES 16
#endif
#if VEC_BYTES == 64 && defined(__AVX512F__)
#define VEC_AVX512 1
#elif VEC_BYTES == 32 && defined(__AVX2__)
#define VEC_AVX2 1
#endif
#if defined(VEC_AVX512) || defined(VEC_AVX2) || (VEC_BYTES == 16 && defined(__FMA__))
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LANES (VEC_BYTES * 8 / PK_REAL_BITS)

typedef PK_BY_TYPE(int32_t, int64_t) lane_int;

typedef real vec __attribute__((vector_size(VEC_BYTES)));
/* The result of a comparison: all ones in a lane where it holds, else zero. A cast between this and
 * `vec` keeps the bits. */
typedef lane_int vec_mask __attribute__((vector_size(VEC_BYTES)));

/* Before a loop of constant length over an array of vectors, to keep them in registers. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
/* Before a loop that should stay a loop: to keep the code small, or so that it is vectorised. */
#define NOT_UNROLLED _Pragma("GCC unroll 1")

PK_INLINE vec vec_splat(real x) {
    return x - (vec){0}; /* exact for every x: adding would turn -0 into +0 */
}

/* No load or store needs alignment. */
PK_INLINE vec vec_load(const real *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

PK_INLINE void vec_store(real *to, vec v) {
    typedef vec unaligned __attribute__((aligned(sizeof(real))));
    *(unaligned *)to = v; /* unlike memcpy, this cannot alias the caller's pointers and sizes */
}

/* True in the lanes below `count`, which may be negative or above LANES. */
PK_INLINE vec_mask vec_first(int count) {
    vec_mask lanes = {0};
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i;
    return lanes < (lane_int)count;
}

PK_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

/* The first `count` lanes (0 to LANES), and zero in the rest, whose memory is not touched. */
PK_INLINE vec vec_load_part(const real *from, int count) {
#if VEC_AVX512
    return PK_BY_TYPE(_mm512_maskz_loadu_ps, _mm512_maskz_loadu_pd)((1u << count) - 1, from);
#elif VEC_AVX2
    return PK_BY_TYPE(_mm256_maskload_ps, _mm256_maskload_pd)(from, (__m256i)vec_first(count));
#else
    vec v = {0};
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = i < count ? from[i] : 0;
    return v;
#endif
}

/* Stores the first `count` lanes (0 to LANES). */
PK_INLINE void vec_store_part(real *to, vec v, int count) {
#if VEC_AVX512
    PK_BY_TYPE(_mm512_mask_storeu_ps, _mm512_mask_storeu_pd)(to, (1u << count) - 1, v);
#else /* as a few plain stores: AVX2's masked store takes 40 micro-ops on AMD */
    real lanes[LANES];
    const real *from = lanes;
    vec_store(lanes, v);
    UNROLLED for (int run = LANES; run > 0; run >>= 1) {
        if (!(count & run)) continue;
        memcpy(to, from, run * sizeof(real));
        to += run, from += run;
    }
#endif
}

/* Loads or stores the first `lanes` lanes, with a fast path for a whole vector. */
PK_INLINE vec vec_load_n(const real *from, int lanes) {
    return lanes == LANES ? vec_load(from) : vec_load_part(from, lanes);
}

PK_INLINE void vec_store_n(real *to, vec v, int lanes) {
    if (lanes == LANES)
        vec_store(to, v);
    else
        vec_store_part(to, v, lanes);
}

/* a * b + c. Like pk_fma, it rounds once if the build has the instruction, and else twice. */
PK_INLINE vec vec_fma(vec a, vec b, vec c) {
#if VEC_AVX512
    return PK_BY_TYPE(_mm512_fmadd_ps, _mm512_fmadd_pd)(a, b, c);
#elif VEC_AVX2
    return PK_BY_TYPE(_mm256_fmadd_ps, _mm256_fmadd_pd)(a, b, c);
#elif VEC_BYTES == 16 && defined(__FMA__)
    return PK_BY_TYPE(_mm_fmadd_ps, _mm_fmadd_pd)(a, b, c);
#elif VEC_BYTES == 16 && defined(__aarch64__)
    return PK_BY_TYPE(vfmaq_f32, vfmaq_f64)(c, a, b);
#elif PK_HAS_FMA
    NOT_UNROLLED for (int i = 0; i < LANES; i++) c[i] = pk_fma(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

/* Picks lanes by number, where those of b follow those of a. */
#if defined(__clang__) || __GNUC__ >= 12
#define VEC_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define VEC_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vec_mask){__VA_ARGS__})
#endif

/* A quad is 16 bytes of a vector. Shuffles within quads are the cheap ones. */
#define QUAD (128 / PK_REAL_BITS)
#if QUAD == 4
#define IN_QUAD(q, a, b, c, d) a + 4 * q, b + 4 * q, c + 4 * q, d + 4 * q
#else
#define IN_QUAD(q, a, b) a + 2 * q, b + 2 * q
#endif
#if VEC_BYTES == 64
#define EACH_QUAD(...)                                                                             \
    IN_QUAD(0, __VA_ARGS__), IN_QUAD(1, __VA_ARGS__), IN_QUAD(2, __VA_ARGS__),                     \
        IN_QUAD(3, __VA_ARGS__)
#elif VEC_BYTES == 32
#define EACH_QUAD(...) IN_QUAD(0, __VA_ARGS__), IN_QUAD(1, __VA_ARGS__)
#else
#define EACH_QUAD(...) __VA_ARGS__
#endif

/* Transposes QUAD vectors as QUAD x QUAD matrices side by side. */
PK_INLINE void vec_transpose_quads(vec *v) {
    enum { B = LANES };
#if QUAD == 4
    vec low01 = VEC_SHUFFLE(v[0], v[1], EACH_QUAD(0, B, 1, B + 1));
    vec low23 = VEC_SHUFFLE(v[2], v[3], EACH_QUAD(0, B, 1, B + 1));
    vec high01 = VEC_SHUFFLE(v[0], v[1], EACH_QUAD(2, B + 2, 3, B + 3));
    vec high23 = VEC_SHUFFLE(v[2], v[3], EACH_QUAD(2, B + 2, 3, B + 3));
    v[0] = VEC_SHUFFLE(low01, low23, EACH_QUAD(0, 1, B, B + 1));
    v[1] = VEC_SHUFFLE(low01, low23, EACH_QUAD(2, 3, B + 2, B + 3));
    v[2] = VEC_SHUFFLE(high01, high23, EACH_QUAD(0, 1, B, B + 1));
    v[3] = VEC_SHUFFLE(high01, high23, EACH_QUAD(2, 3, B + 2, B + 3));
#else
    vec low = VEC_SHUFFLE(v[0], v[1], EACH_QUAD(0, B));
    v[1] = VEC_SHUFFLE(v[0], v[1], EACH_QUAD(1, B + 1));
    v[0] = low;
#endif
}

#if VEC_AVX512
/* The even quads of both go to the first, and the odd ones to the second. */
PK_INLINE void vec_unzip_quads(vec *first, vec *second) {
    __m512 a = (__m512)*first, b = (__m512)*second;
    *first = (vec)_mm512_shuffle_f32x4(a, b, 0x88);
    *second = (vec)_mm512_shuffle_f32x4(a, b, 0xdd);
}
#endif

/* Transposes LANES vectors in place. */
PK_INLINE void vec_transpose(vec *v) {
#if VEC_AVX512
    UNROLLED for (int i = 0; i < QUAD; i++) {
        vec_unzip_quads(v + i, v + i + QUAD);
        vec_unzip_quads(v + i + 2 * QUAD, v + i + 3 * QUAD);
        vec_unzip_quads(v + i, v + i + 2 * QUAD);
        vec_unzip_quads(v + i + QUAD, v + i + 3 * QUAD);
    }
#elif VEC_AVX2
    UNROLLED for (int i = 0; i < QUAD; i++) {
        __m256 a = (__m256)v[i], b = (__m256)v[i + QUAD];
        v[i] = (vec)_mm256_permute2f128_ps(a, b, 0x20);
        v[i + QUAD] = (vec)_mm256_permute2f128_ps(a, b, 0x31);
    }
#elif VEC_BYTES > 16
    for (int row = 0; row < LANES; row++)
        for (int lane = 0; lane < row - row % QUAD; lane++) {
            const int other_row = lane - lane % QUAD + row % QUAD;
            const int other_lane = row - row % QUAD + lane % QUAD;
            const real kept = v[row][lane];
            v[row][lane] = v[other_row][other_lane], v[other_row][other_lane] = kept;
        }
#endif
    UNROLLED for (int i = 0; i < LANES; i += QUAD) vec_transpose_quads(v + i);
}

/* Reads QUAD columns of LANES rows: lane r of columns[c] is from[r * stride + c]. The loads do half
 * of the work, so this is faster than vec_transpose. */
PK_INLINE void vec_load_columns(vec *columns, const real *from, int64_t stride) {
    UNROLLED for (int r = 0; r < QUAD; r++) {
#define LOAD_QUAD(q) _mm_loadu_ps((const float *)(from + (r + q * QUAD) * stride))
#if VEC_AVX512
        /* A masked broadcast from memory leaves the one shuffle port free. */
        __m512 v = _mm512_broadcast_f32x4(LOAD_QUAD(0));
        v = _mm512_mask_broadcast_f32x4(v, 0x00f0, LOAD_QUAD(1));
        v = _mm512_mask_broadcast_f32x4(v, 0x0f00, LOAD_QUAD(2));
        columns[r] = (vec)_mm512_mask_broadcast_f32x4(v, 0xf000, LOAD_QUAD(3));
#elif VEC_AVX2
        __m256 low = _mm256_castps128_ps256(LOAD_QUAD(0));
        columns[r] = (vec)_mm256_insertf128_ps(low, LOAD_QUAD(1), 1);
#else
        real lanes[LANES];
        for (int i = 0; i < LANES; i += QUAD) memcpy(lanes + i, from + (r + i) * stride, 16);
        columns[r] = vec_load(lanes);
#endif
#undef LOAD_QUAD
    }
    vec_transpose_quads(columns);
}

#endif
