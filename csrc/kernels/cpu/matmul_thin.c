/* A few rows times a transposed matrix, as in a linear layer at batch 1. Each element of b is used
 * too few times to repay packing, so it is transposed in registers on its way to the sums. */
#include "matmul.h"

enum { MAX_GROUPS = 2 };

/* `groups` vectors of columns from `col` on. Only a lone group may have fewer than LANES. */
VEC_INLINE void thin_tile(const block *p, int64_t col, int rows, int groups, int width) {
    const matrix a = p->a, w = transposed(from(p->b, 0, col));
    vec sums[MAX_GROUPS][THIN], columns[LANES];
    UNROLLED for (int g = 0; g < groups; g++) {
        UNROLLED for (int i = 0; i < rows; i++) sums[g][i] = vec_splat(0);
    }
#define ADD_COLUMN(g, k, column)                                                                   \
    UNROLLED for (int i = 0; i < rows; i++) sums[g][i] =                                           \
        vec_fma(vec_splat(*from(a, i, k).data), column, sums[g][i])

    int64_t k = 0;
    for (; width == LANES && k + QUAD <= p->depth; k += QUAD) {
        UNROLLED for (int g = 0; g < groups; g++) {
            vec_load_columns(columns, w.data + g * LANES * w.row + k, w.row);
            UNROLLED for (int q = 0; q < QUAD; q++) ADD_COLUMN(g, k + q, columns[q]);
        }
    }
    for (; k < p->depth; k += LANES) {
        int steps = (int)least(LANES, p->depth - k);
        UNROLLED for (int g = 0; g < groups; g++) {
            vec edge[LANES];
            load_edge_columns(edge, from(w, g * LANES, k), width, steps);
            for (int q = 0; q < steps; q++) ADD_COLUMN(g, k + q, edge[q]);
        }
    }
#undef ADD_COLUMN

    UNROLLED for (int g = 0; g < groups; g++) {
        UNROLLED for (int i = 0; i < rows; i++) {
            for (int n = 0; n < p->n_addends; n++)
                sums[g][i] += load_lanes(from(p->addends[n], i, col + g * LANES).data, width);
            store_lanes(from(p->c, i, col + g * LANES).data, sums[g][i], width);
        }
    }
}

VEC_INLINE void thin_sweep(const block *p, int rows) {
    int64_t col = 0;
    for (; col + MAX_GROUPS * LANES <= p->cols; col += MAX_GROUPS * LANES)
        thin_tile(p, col, rows, MAX_GROUPS, LANES);
    for (; col < p->cols; col += LANES)
        thin_tile(p, col, rows, 1, (int)least(LANES, p->cols - col));
}

void PK_SYMBOL(multiply_thin)(const block *p) {
    switch (p->rows) {
    case 1: thin_sweep(p, 1); break;
    case 2: thin_sweep(p, 2); break;
    case 3: thin_sweep(p, 3); break;
    case 4: thin_sweep(p, 4); break;
    }
}
