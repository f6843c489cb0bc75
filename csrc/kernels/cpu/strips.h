/* Small matrix products for attention, on strips of two vectors. Every result is one chain of
 * fused multiply-adds in order, so its bits do not depend on the lane or block that it falls in. */
#ifndef PK_STRIPS_H
#define PK_STRIPS_H

#include "rows.h"

enum { STRIP = 2 * LANES };

typedef union {
    vec half[2];
    vec_mask mask[2];
    real lane[STRIP];
    lane_int flag[STRIP];
} strip;

#define EACH_HALF(h) UNROLLED for (int h = 0; h < 2; h++)

/* Element (i, k) is data[i * row + k * column]. */
typedef struct {
    real *data;
    int64_t row, column;
} matrix;

static inline matrix from_row(matrix m, int64_t first) {
    return (matrix){m.data + first * m.row, m.row, m.column};
}

static inline matrix transposed(matrix m) {
    return (matrix){m.data, m.column, m.row};
}

VEC_INLINE void multiply_rows(int rows, strip *c, matrix a, const strip *b, int64_t depth,
                              bool add) {
    vec sums[6][2];
    UNROLLED for (int i = 0; i < rows; i++) EACH_HALF(h) sums[i][h] = add ? c[i].half[h] : (vec){0};
    const real *column = a.data;
    _Pragma("GCC unroll 2") for (const strip *end = b + depth; b < end; b++, column += a.column) {
        vec low = b->half[0], high = b->half[1];
        UNROLLED for (int i = 0; i < rows; i++) {
            vec factor = vec_splat(column[i * a.row]);
            sums[i][0] = vec_fma(factor, low, sums[i][0]);
            sums[i][1] = vec_fma(factor, high, sums[i][1]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) EACH_HALF(h) c[i].half[h] = sums[i][h];
}

/* c[i] = (c[i] if `add`) + the sum over k < depth of a(i, k) * b[k], for each i < rows. */
static inline void multiply(strip *c, int64_t rows, matrix a, const strip *b, int64_t depth,
                            bool add) {
    while (rows > 0) {
        /* Fewer than four rows cannot fill the FMA pipes, so 8 goes as 4 + 4. */
        int now = rows >= 6 && rows != 8 ? 6 : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
        if (now == 6) multiply_rows(6, c, a, b, depth, add);
        if (now == 4) multiply_rows(4, c, a, b, depth, add);
        if (now == 2) multiply_rows(2, c, a, b, depth, add);
        if (now == 1) multiply_rows(1, c, a, b, depth, add);
        c += now, rows -= now, a = from_row(a, now);
    }
}

static inline bool all_finite(const strip *s, int64_t count) {
    strip bad = {.flag = {0}};
    for (int64_t i = 0; i < count; i++) EACH_HALF(h) bad.mask[h] |= s[i].half[h] * 0 != 0;
    lane_int any = 0;
    for (int i = 0; i < STRIP; i++) any |= bad.flag[i];
    return !any;
}

/* Lane r of to[d] = scale * from(r, d), and 0 past the last row. `from` has unit column stride. */
static inline void load_transposed(strip *to, matrix from, int rows, int64_t width, real scale) {
    int64_t d = 0;
    for (; rows == STRIP && d + QUAD <= width; d += QUAD) {
        EACH_HALF(h) {
            vec columns[QUAD];
            vec_load_columns(columns, from.data + h * LANES * from.row + d, from.row);
            UNROLLED for (int c = 0; c < QUAD; c++) to[d + c].half[h] = columns[c] * scale;
        }
    }
    memset(to + d, 0, (width - d) * sizeof(strip));
    for (int r = 0; d < width && r < rows; r++)
        for (int64_t c = d; c < width; c++) to[c].lane[r] = from.data[r * from.row + c] * scale;
}

/* to(r, d) = lane r of from[d] * scale. Adding 0 makes -0 into +0, as a masked term would. */
static inline void store_transposed(matrix to, const strip *from, strip scale, int rows,
                                    int64_t width) {
    for (int first = 0; first < rows; first += LANES) {
        int h = first / LANES;
        EACH_VEC(width, {
            vec v[LANES];
            UNROLLED for (int c = 0; c < LANES; c++) {
                v[c] = from[at + (c < lanes ? c : 0)].half[h] * scale.half[h] + 0;
            }
            vec_transpose(v);
            UNROLLED for (int r = 0; r < LANES; r++) {
                if (first + r < rows) row_store(to.data + (first + r) * to.row + at, v[r], lanes);
            }
        });
    }
}

#endif
