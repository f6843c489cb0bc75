/* A skinny GEMM: a few rows times a transposed matrix, as in a linear layer at batch 1. Each
 * element of b is used too few times for packing to pay, so it is transposed in registers. */
#include "matmul.h"

enum { MAX_GROUPS = 2 };

VEC_INLINE void add_term(vec *sums, int rows, matrix a, int64_t k, vec column) {
    UNROLLED for (int i = 0; i < rows; i++) {
        sums[i] = vec_fma(vec_splat(*submatrix(a, i, k).data), column, sums[i]);
    }
}

/* Computes `groups` groups of `width` columns, which start at `col` and are `spacing` apart. Each
 * group holds one vector of sums for each row. */
VEC_INLINE void skinny_microkernel(const gemm_block *p, int rows, int64_t col, int groups,
                                   int spacing, int width) {
    const matrix a = p->a, w = transposed(submatrix(p->b, 0, col));
    vec sums[MAX_GROUPS][SKINNY_ROWS];
    UNROLLED for (int g = 0; g < groups; g++) {
        UNROLLED for (int i = 0; i < rows; i++) sums[g][i] = vec_splat(0);
    }

    int64_t k = 0;
    for (; width == LANES && k + QUAD <= p->depth; k += QUAD) {
        UNROLLED for (int g = 0; g < groups; g++) {
            vec columns[QUAD];
            vec_load_columns(columns, opaque(w.data + g * spacing * w.row_stride + k),
                             w.row_stride);
            UNROLLED for (int q = 0; q < QUAD; q++) add_term(sums[g], rows, a, k + q, columns[q]);
        }
    }
    for (; k < p->depth; k += LANES) {
        const int steps = (int)imin(LANES, p->depth - k);
        UNROLLED for (int g = 0; g < groups; g++) {
            vec columns[LANES];
            load_edge_columns(columns, submatrix(w, g * spacing, k), width, steps);
            NOT_UNROLLED for (int q = 0; q < steps; q++)
                add_term(sums[g], rows, a, k + q, columns[q]);
        }
    }

    UNROLLED for (int g = 0; g < groups; g++, col += spacing) {
        UNROLLED for (int i = 0; i < rows; i++) {
            NOT_UNROLLED for (int n = 0; n < p->n_addends; n++) {
                sums[g][i] += vec_load_n(submatrix(p->addends[n], i, col).data, width);
            }
            vec_store_n(submatrix(p->c, i, col).data, sums[g][i], width);
        }
    }
}

/* An FMA has a latency of four cycles, so two groups of columns are computed together. The
 * exception is a stride that is a multiple of 4 KiB, where one group already fills a set of L1. */
VEC_INLINE void multiply_rows(const gemm_block *p, int rows) {
    const int64_t stride = p->b.col_stride * (int64_t)sizeof(real), cols = p->cols;
    int64_t col = 0;
    /* In the last step the two groups may overlap, and compute some sums twice. */
    for (; stride % 4096 && col + LANES < cols; col += 2 * LANES)
        skinny_microkernel(p, rows, col, 2, (int)imin(LANES, cols - col - LANES), LANES);
    for (; col < cols; col += LANES)
        skinny_microkernel(p, rows, col, 1, 0, (int)imin(LANES, cols - col));
}

void PK_SYMBOL(gemm_skinny)(const gemm_block *p) {
    switch (p->rows) {
    case 1: multiply_rows(p, 1); break;
    case 2: multiply_rows(p, 2); break;
    case 3: multiply_rows(p, 3); break;
    case 4: multiply_rows(p, 4); break;
    }
}
