/* A short row is one long chain of dependent steps. So rows go through each step in batches that
 * fit in L1, and what follows from their sums is worked out with a row in each lane. */
#ifndef PK_ROW_BATCHES_H
#define PK_ROW_BATCHES_H

#include "row_sums.h"

enum { BATCH_ROWS = 32, BATCH_ELEMENTS = 2048 };

/* A power of two from `fewest` to BATCH_ROWS, for rows of n. */
static inline int rows_in_batch(int64_t n, int fewest) {
    int rows = BATCH_ROWS;
    while (rows > fewest && rows * n > BATCH_ELEMENTS) rows /= 2;
    return rows;
}

/* Runs the statement for at least `rows` values of r, in whole vectors. */
#define ROWS_IN_LANES(rows, ...)                                                                   \
    for (int lane_0 = 0; lane_0 < (rows); lane_0 += LANES) {                                       \
        NOT_UNROLLED for (int r = lane_0; r < lane_0 + LANES; r++) __VA_ARGS__;                    \
    }

/* Interleaves the lanes of a and b, and adds the upper half of those to the lower. */
PK_INLINE vec_f64 add_halves_of_both(vec_f64 a, vec_f64 b) {
#if defined(__clang__) || __GNUC__ >= 12
#define PICK(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
    typedef int64_t lane_numbers __attribute__((vector_size(VEC_BYTES)));
#define PICK(...) __builtin_shuffle(a, b, (lane_numbers){__VA_ARGS__})
#endif
#if VEC_BYTES == 64
    return PICK(0, 8, 1, 9, 2, 10, 3, 11) + PICK(4, 12, 5, 13, 6, 14, 7, 15);
#elif VEC_BYTES == 32
    return PICK(0, 4, 1, 5) + PICK(2, 6, 3, 7);
#else
    return PICK(0, 2) + PICK(1, 3);
#endif
#undef PICK
}

/* Lane r is the total of folded[r], for F64_LANES sums at once. */
PK_INLINE vec_f64 row_totals(const vec_f64 *folded) {
    vec_f64 v[F64_LANES];
    UNROLLED for (int r = 0; r < F64_LANES; r++) v[r] = folded[r];
    UNROLLED for (int half = F64_LANES / 2; half > 0; half >>= 1) {
        UNROLLED for (int r = 0; r < half; r++) v[r] = add_halves_of_both(v[r], v[r + half]);
    }
    return v[0];
}

/* A sum for each row of a batch. add_chunk adds to each the total of its folded `chunk`. */
typedef struct {
    vec_f64 chunk[BATCH_ROWS];
    union {
        vec_f64 vectors[BATCH_ROWS / F64_LANES];
        double of[BATCH_ROWS];
    };
} batch_sums;

PK_INLINE void clear_sums(batch_sums *sums, int rows) {
    UNROLLED for (int i = 0; i < BATCH_ROWS / F64_LANES; i++) sums->vectors[i] = (vec_f64){0};
    const int last = (rows - 1) & -F64_LANES;
    UNROLLED for (int r = 0; r < F64_LANES; r++) sums->chunk[last + r] = (vec_f64){0};
}

static OUT_OF_LINE void add_chunk(batch_sums *sums, int rows) {
    for (int r = 0; r < rows; r += F64_LANES)
        sums->vectors[r / F64_LANES] += row_totals(sums->chunk + r);
}

#endif
