/* A few rows times a transposed matrix, as in a linear layer at batch 1. Each element of b is used
 * too few times to repay packing, so it is transposed in registers on its way to the sums. */
#include "matmul.h"

enum { MAX_GROUPS = 2 };

VEC_INLINE void add_term(vec *sums, int rows, matrix a, int64_t k, vec column) {
    UNROLLED for (int i = 0; i < rows; i++) {
        sums[i] = vec_fma(vec_splat(*from(a, i, k).data), column, sums[i]);
    }
}

/* Groups of `width` columns, `spacing` apart from `col` on. Each is one vector of sums a row. */
VEC_INLINE void thin_tile(const block *p, int rows, int64_t col, int groups, int spacing,
                          int width) {
    const matrix a = p->a, w = transposed(from(p->b, 0, col));
    vec sums[MAX_GROUPS][THIN];
    UNROLLED for (int g = 0; g < groups; g++) {
        UNROLLED for (int i = 0; i < rows; i++) sums[g][i] = vec_splat(0);
    }

    int64_t k = 0;
    for (; width == LANES && k + QUAD <= p->depth; k += QUAD) {
        UNROLLED for (int g = 0; g < groups; g++) {
            vec columns[QUAD];
            vec_load_columns(columns, opaque(w.data + g * spacing * w.row + k), w.row);
            UNROLLED for (int q = 0; q < QUAD; q++) add_term(sums[g], rows, a, k + q, columns[q]);
        }
    }
    for (; k < p->depth; k += LANES) {
        const int steps = (int)least(LANES, p->depth - k);
        UNROLLED for (int g = 0; g < groups; g++) {
            vec columns[LANES];
            load_edge_columns(columns, from(w, g * spacing, k), width, steps);
            NOT_UNROLLED for (int q = 0; q < steps; q++)
                add_term(sums[g], rows, a, k + q, columns[q]);
        }
    }

    UNROLLED for (int g = 0; g < groups; g++, col += spacing) {
        UNROLLED for (int i = 0; i < rows; i++) {
            NOT_UNROLLED for (int n = 0; n < p->n_addends; n++) {
                sums[g][i] += row_load(from(p->addends[n], i, col).data, width);
            }
            row_store(from(p->c, i, col).data, sums[g][i], width);
        }
    }
}

/* A chain waits four cycles for each term, so two groups go side by side. Not so at a stride that
 * is a multiple of 4 KiB, where the lines of one group already fill a set of L1. */
VEC_INLINE void thin_sweep(const block *p, int rows) {
    const int64_t stride = p->b.col * (int64_t)sizeof(real), cols = p->cols;
    int64_t col = 0;
    /* At the end the two groups overlap, and work out some sums twice. */
    for (; stride % 4096 && col + LANES < cols; col += 2 * LANES)
        thin_tile(p, rows, col, 2, (int)least(LANES, cols - col - LANES), LANES);
    for (; col < cols; col += LANES) thin_tile(p, rows, col, 1, 0, (int)least(LANES, cols - col));
}

void PK_SYMBOL(multiply_thin)(const block *p) {
    switch (p->rows) {
    case 1: thin_sweep(p, 1); break;
    case 2: thin_sweep(p, 2); break;
    case 3: thin_sweep(p, 3); break;
    case 4: thin_sweep(p, 4); break;
    }
}
