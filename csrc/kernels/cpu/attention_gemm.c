/* The products of attention_gemm.h, in micro-tiles whose sums stay in registers. */
#include "attention_gemm.h"

enum { ATTN_MR = VEC_BYTES == 64 ? 8 : 6 };

/* Runs the statement for micro-tiles that cover round_up_rows(count) rows. `at` is the first row of
 * each, and `rows` its height, a compile-time constant. If ATTN_MR is 6, 8 rows go as 4 + 4. */
#define EACH_MICRO_TILE(count, statement)                                                          \
    for (int64_t at = 0, end = round_up_rows(count); at < end;) {                                  \
        if (end - at == ATTN_MR || end - at >= ATTN_MR + ATTN_MIN_MR) {                            \
            const int rows = ATTN_MR;                                                              \
            statement;                                                                             \
            at += rows;                                                                            \
        } else {                                                                                   \
            const int rows = ATTN_MIN_MR;                                                          \
            statement;                                                                             \
            at += rows;                                                                            \
        }                                                                                          \
    }

/* sums[i] += a[i * row + k * column] * b[k], for each k < depth in turn. */
VEC_INLINE void add_products(int rows, vec sums[][ATTN_NR_VECTORS], const real *a, int row,
                             int column, const panel_row *b, int64_t depth) {
    _Pragma("GCC unroll 2") for (const panel_row *end = b + depth; b < end; b++, a += column) {
        UNROLLED for (int i = 0; i < rows; i++) {
            EACH_VECTOR(h) sums[i][h] = vec_fma(vec_splat(a[i * row]), b->vector[h], sums[i][h]);
        }
    }
}

VEC_INLINE void microkernel_nn(int rows, panel_row *c, packed_matrix a, const panel_row *b,
                               bool add) {
    vec sums[ATTN_MR][ATTN_NR_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) EACH_VECTOR(h) sums[i][h] =
        add ? c[i].vector[h] : (vec){0};
    for (int64_t d = 0; d < a.width; d += ATTN_NR, a.rows += a.height)
        add_products(rows, sums, (real *)a.rows, ATTN_NR, 1, b + d, imin(ATTN_NR, a.width - d));
    UNROLLED for (int i = 0; i < rows; i++) EACH_VECTOR(h) c[i].vector[h] = sums[i][h];
}

VEC_INLINE void microkernel_tn(int rows, panel_row *c, const real *a, const panel_row *b,
                               int64_t depth) {
    vec sums[ATTN_MR][ATTN_NR_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) EACH_VECTOR(h) sums[i][h] = (vec){0};
    add_products(rows, sums, a, 1, ATTN_NR, b, depth);
    UNROLLED for (int i = 0; i < rows; i++) EACH_VECTOR(h) c[i].vector[h] = sums[i][h];
}

void attention_gemm_nn(panel_row *c, const packed_matrix *a, int64_t count, const panel_row *b,
                       bool add) {
    EACH_MICRO_TILE(count, microkernel_nn(rows, c + at, packed_from_row(*a, at), b, add))
}

void attention_gemm_tn(panel_row *c, const packed_matrix *a, int64_t count, const panel_row *b) {
    const panel_row *panel = a->rows;
    for (int64_t d = 0; d < a->width; d += ATTN_NR, panel += a->height)
        EACH_MICRO_TILE(imin(ATTN_NR, a->width - d),
                        microkernel_tn(rows, c + d + at, (const real *)panel + at, b, count))
}
