/* Loops, maxima and exponentials along one contiguous row. */
#ifndef PK_ROWS_H
#define PK_ROWS_H

#include <math.h>

#include "ranges.h"
#include "vec_floats.h"
#include "shared/exponential.h"
#include "shared/logarithm.h"

/* Runs the statements for each vector of a row of n, with `at` its start and `lanes` its length.
 * They are compiled twice, so that `lanes` is a constant for all but a short last vector. */
#define EACH_VEC(n, ...)                                                                           \
    do {                                                                                           \
        int64_t at = 0;                                                                            \
        for (const int lanes = LANES; at + LANES <= (n); at += LANES) {                            \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (at < (n)) {                                                                            \
            const int lanes = (int)((n) - at) & (LANES - 1);                                       \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* Keeps the first `lanes` lanes, and sets the others to `fill`. */
PK_INLINE vec vec_fill_tail(vec v, int lanes, real fill) {
    return lanes == LANES ? v : vec_select(vec_first(lanes), v, vec_splat(fill));
}

/* The larger in each lane. A NaN in x is ignored. */
PK_INLINE vec vec_max(vec max, vec x) {
#if VEC_AVX512
    return PK_BY_TYPE(_mm512_max_ps, _mm512_max_pd)(x, max);
#elif VEC_AVX2
    return PK_BY_TYPE(_mm256_max_ps, _mm256_max_pd)(x, max);
#else
    return vec_select(x > max, x, max);
#endif
}

typedef pk_bits vec_bits __attribute__((vector_size(VEC_BYTES)));

PK_INLINE vec vec_exp_poly(vec x) {
    real lanes[LANES];
    vec_store(lanes, x);
    NOT_UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = pk_exp_poly(lanes[i]);
    return vec_load(lanes);
}

enum { EXP_VECTORS = 4 }; /* as many vectors as the registers can take through vec_exps together */

/* pk_exp of `count` vectors in place, bit for bit, for values that are at most 0 or NaN. One
 * exponential is a dependency chain too long for a CPU to overlap with the next, so their steps are
 * interleaved. */
PK_INLINE void vec_exps(vec *v, int count) {
    /* The power of two is built 2^64 times too large, so that it is a normal number even where the
     * result is subnormal. The last step scales it back. */
    const real rounder = PK_ROUNDER + PK_BIAS + 64, lowest = -(PK_BIAS + 64) * PK_LN2;
    vec rounded[EXP_VECTORS], k[EXP_VECTORS];
#define STEP(statement) UNROLLED for (int i = 0; i < count; i++) statement
    STEP(v[i] = vec_max(v[i], vec_splat(lowest)));
    STEP(rounded[i] = vec_fma(v[i], vec_splat(PK_LOG2_E), vec_splat(rounder)));
    STEP(k[i] = rounded[i] - rounder);
    STEP(v[i] = vec_fma(k[i], vec_splat(-PK_LN2_HIGH), v[i]));
    STEP(v[i] = vec_fma(k[i], vec_splat(-PK_LN2_LOW), v[i]));
    STEP(v[i] = vec_fma(vec_exp_poly(v[i]), v[i], vec_splat(1)));
#if VEC_AVX512 /* this rounds once too */
    STEP(v[i] = PK_BY_TYPE(_mm512_scalef_ps, _mm512_scalef_pd)(v[i], k[i]));
#else
    STEP(v[i] *= (vec)((vec_bits)rounded[i] << PK_MANTISSA));
    STEP(v[i] *= PK_R(0x1p-64));
#endif
#undef STEP
}

PK_INLINE vec vec_exp(vec x) {
    vec_exps(&x, 1);
    return x;
}

/* The largest value that is not NaN; -inf if there is none. A zero comes out as +0, so the order
 * of the comparisons does not matter. */
PK_INLINE real row_max(pk_floats x, int64_t n) {
    vec max = vec_splat(-INFINITY), other = max;
    for (; n >= 2 * LANES; n -= 2 * LANES, x = pk_floats_from(x, 2 * LANES))
        max = vec_max(max, vec_get(x, 0, LANES)), other = vec_max(other, vec_get(x, LANES, LANES));
    max = vec_max(max, other);
    EACH_VEC(n, max = vec_max(max, vec_fill_tail(vec_get(x, at, lanes), lanes, -INFINITY)));
    UNROLLED for (int half = LANES / 2; half > 0; half >>= 1) {
        vec upper = max;
        UNROLLED for (int i = 0; i < LANES; i++) upper[i] = max[i ^ half];
        max = vec_max(max, upper);
    }
    return max[0] + 0;
}

#endif
