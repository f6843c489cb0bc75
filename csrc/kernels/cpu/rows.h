/* Walks, sums and exponentials along one contiguous row. */
#ifndef PK_ROWS_H
#define PK_ROWS_H

#include <math.h>

#include "ranges.h"
#include "vec.h"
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

VEC_INLINE vec row_load(const real *from, int lanes) {
    return lanes == LANES ? vec_load(from) : vec_load_part(from, lanes);
}

VEC_INLINE void row_store(real *to, vec v, int lanes) {
    if (lanes == LANES)
        vec_store(to, v);
    else
        vec_store_part(to, v, lanes);
}

VEC_INLINE vec row_keep(vec v, int lanes, real rest) {
    return lanes == LANES ? v : vec_select(vec_first(lanes), v, vec_splat(rest));
}

VEC_INLINE vec vec_exp(vec x) {
    real lanes[LANES];
    vec_store(lanes, x);
    _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) lanes[i] = pk_exp(lanes[i]);
    return vec_load(lanes);
}

/* Passes over a NaN in x. */
VEC_INLINE vec vec_larger(vec most, vec x) {
#if defined(__AVX2__)
    return BY_TYPE(_mm256_max_ps, _mm256_max_pd)(x, most);
#else
    return vec_select(x > most, x, most);
#endif
}

/* A sum in float64 for each lane, so that a row of any length stays accurate. The lanes are then
 * folded by halves, which a rotation of them does not change: zeros before or after a row's values
 * leave its sum the same bits. */
typedef double wide __attribute__((vector_size(VEC_BYTES)));
enum { WIDE_LANES = VEC_BYTES / 8 };
typedef struct {
    wide low, high;
} row_sum;

VEC_INLINE void row_add(row_sum *sum, vec v, int lanes) {
    v = row_keep(v, lanes, 0);
#if PK_REAL_BITS == 64
    sum->low += v;
#elif defined(__AVX2__)
    sum->low += _mm256_cvtps_pd(_mm256_castps256_ps128(v));
    sum->high += _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1));
#else
    sum->low += (wide){v[0], v[1]};
    sum->high += (wide){v[2], v[3]};
#endif
}

VEC_INLINE double row_total(row_sum sum) {
    wide v = sum.low + sum.high;
#if VEC_BYTES == 32
    return (v[0] + v[2]) + (v[1] + v[3]);
#else
    return v[0] + v[1];
#endif
}

/* The largest value that is not NaN; -inf if there is none. */
VEC_INLINE real row_max(const real *x, int64_t n) {
    vec most = vec_splat(-INFINITY);
    EACH_VEC(n, most = vec_larger(most, row_keep(row_load(x + at, lanes), lanes, -INFINITY)));
    UNROLLED for (int half = LANES / 2; half > 0; half >>= 1) {
        vec upper = most;
        UNROLLED for (int i = 0; i < LANES; i++) upper[i] = most[i ^ half];
        most = vec_larger(most, upper);
    }
    return most[0];
}

/* The sum of exp(x - shift). The terms go to `terms` too, which may be x or NULL. */
VEC_INLINE double row_exp_sum(real *terms, const real *x, real shift, int64_t n) {
    row_sum sum = {0};
    EACH_VEC(n, {
        vec term = vec_exp(row_load(x + at, lanes) - shift);
        if (terms) row_store(terms + at, term, lanes);
        row_add(&sum, term, lanes);
    });
    return row_total(sum);
}

#endif
