/* Sums by lanes, as shared/sums.h defines them, for any vector width. */
#ifndef PK_ROW_SUMS_H
#define PK_ROW_SUMS_H

#include "prefetch.h"
#include "rows.h"
#include "shared/row_scalars.h"
#include "shared/sums.h"

typedef double vec_f64 __attribute__((vector_size(VEC_BYTES)));
enum { F64_LANES = VEC_BYTES / 8, F64_PER_VEC = LANES / F64_LANES };

/* Piece number `piece` of a vector, out of F64_PER_VEC, in float64. */
PK_INLINE vec_f64 vec_widen(vec v, int piece) {
#if PK_REAL_BITS == 32 && VEC_AVX512
    return _mm512_cvtps_pd(piece ? _mm512_extractf32x8_ps(v, 1) : _mm512_castps512_ps256(v));
#elif PK_REAL_BITS == 32 && VEC_AVX2
    return _mm256_cvtps_pd(piece ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
#else
    vec_f64 wide = {0};
    UNROLLED for (int i = 0; i < F64_LANES; i++) wide[i] = v[piece * F64_LANES + i];
    return wide;
#endif
}

/* The lanes of a sum fill several vectors. Terms are added to the first, which then goes to the
 * back, so that no register is chosen by a variable. The total is the same for any rotation. */
enum { F64_VECS_IN_SUM = PK_SUM_LANES / F64_LANES, VECS_IN_SUM = PK_SUM_LANES / LANES };

typedef struct {
    vec_f64 vectors[F64_VECS_IN_SUM];
} row_sum;

/* The same with lanes of `real`, for sums that are short. */
typedef struct {
    vec vectors[VECS_IN_SUM];
} short_sum;

#define REPLACE_FIRST(sum, count, value)                                                           \
    do {                                                                                           \
        const __typeof__((sum)->vectors[0]) replacement = (value);                                 \
        UNROLLED for (int at_ = 1; at_ < (count); at_++) {                                         \
            (sum)->vectors[at_ - 1] = (sum)->vectors[at_];                                         \
        }                                                                                          \
        (sum)->vectors[(count) - 1] = replacement;                                                 \
    } while (0)

PK_INLINE void row_add_f64(row_sum *sum, vec_f64 terms) {
    REPLACE_FIRST(sum, F64_VECS_IN_SUM, sum->vectors[0] + terms);
}

/* Adds the first `lanes` lanes. Only the last vector of a sum may have fewer than LANES. */
PK_INLINE void row_add(row_sum *sum, vec terms, int lanes) {
    terms = vec_fill_tail(terms, lanes, 0);
    UNROLLED for (int i = 0; i < F64_PER_VEC; i++) row_add_f64(sum, vec_widen(terms, i));
}

/* The first levels of a sum's total, which leave one vector. */
PK_INLINE vec_f64 row_folded(row_sum sum) {
    UNROLLED for (int half = F64_VECS_IN_SUM / 2; half > 0; half >>= 1) {
        UNROLLED for (int i = 0; i < half; i++) sum.vectors[i] += sum.vectors[i + half];
    }
    return sum.vectors[0];
}

PK_INLINE double folded_total(vec_f64 v) {
#if VEC_BYTES == 64
    typedef double halved __attribute__((vector_size(32)));
    const halved half = (halved){v[0], v[1], v[2], v[3]} + (halved){v[4], v[5], v[6], v[7]};
    return (half[0] + half[2]) + (half[1] + half[3]);
#elif VEC_BYTES == 32
    return (v[0] + v[2]) + (v[1] + v[3]);
#else
    return v[0] + v[1];
#endif
}

PK_INLINE double row_total(row_sum sum) {
    return folded_total(row_folded(sum));
}

PK_INLINE void short_add(short_sum *sum, vec terms) {
    REPLACE_FIRST(sum, VECS_IN_SUM, sum->vectors[0] + terms);
}

PK_INLINE void short_add_product(short_sum *sum, vec a, vec b) {
    REPLACE_FIRST(sum, VECS_IN_SUM, vec_fma(a, b, sum->vectors[0]));
}

PK_INLINE vec_f64 short_folded(short_sum sum) {
    row_sum wide;
    UNROLLED for (int i = 0; i < F64_VECS_IN_SUM; i++) {
        wide.vectors[i] = vec_widen(sum.vectors[i / F64_PER_VEC], i % F64_PER_VEC);
    }
    return row_folded(wide);
}

/* EACH_VEC for statements that add to a sum. It takes a whole rotation at a time, so that the
 * vectors of the sum stay in their registers. */
#define EACH_TERM_VEC(n, ...)                                                                      \
    do {                                                                                           \
        int64_t at = 0;                                                                            \
        for (const int lanes = LANES; at + PK_SUM_LANES <= (n);) {                                 \
            UNROLLED for (int turn = 0; turn < VECS_IN_SUM; turn++, at += LANES) {                 \
                __VA_ARGS__;                                                                       \
            }                                                                                      \
        }                                                                                          \
        for (const int lanes = LANES; VECS_IN_SUM > 1 && at + LANES <= (n); at += LANES) {         \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (at < (n)) {                                                                            \
            const int lanes = (int)((n) - at) & (LANES - 1);                                       \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* The sum of exp(x - shift), where no x is above the shift. Each term, times `scale`, also goes to
 * `terms`, which may be x or have no data. Unless `ahead` is 0, it prefetches the row that begins
 * that many elements after x. */
PK_INLINE row_sum add_exps(pk_floats terms, pk_floats x, real shift, real scale, int64_t n,
                           int64_t ahead) {
    enum { STEP = EXP_VECTORS * LANES };
    row_sum sum = {0};
    int64_t done = 0;
    for (; done + STEP <= n; done += STEP) {
        vec v[EXP_VECTORS];
        UNROLLED for (int i = 0; i < EXP_VECTORS; i++) {
            v[i] = vec_get(x, done + i * LANES, LANES) - shift;
            if (ahead && i * LANES % LINE_REALS == 0)
                prefetch_to_l2(pk_floats_from(x, ahead + done + i * LANES).data);
        }
        vec_exps(v, EXP_VECTORS);
        UNROLLED for (int i = 0; i < EXP_VECTORS; i++) {
            if (terms.data) vec_set(terms, done + i * LANES, v[i] * scale, LANES);
            row_add(&sum, v[i], LANES);
        }
    }
    EACH_VEC(n - done, {
        vec term = vec_exp(vec_get(x, done + at, lanes) - shift);
        if (terms.data) vec_set(terms, done + at, term * scale, lanes);
        row_add(&sum, term, lanes);
    });
    return sum;
}

PK_INLINE double row_exps(pk_floats terms, pk_floats x, real shift, real scale, int64_t n) {
    return row_total(add_exps(terms, x, shift, scale, n, 0));
}

PK_INLINE double row_sum_of_exps(pk_floats x, real shift, int64_t n) {
    return row_exps(reals_at(NULL), x, shift, 1, n);
}

#endif
