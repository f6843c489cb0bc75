/* A skinny GEMM: a few rows times a transposed matrix, as in a linear layer at batch 1. Each
 * element of b is used too few times for packing to pay, so it is transposed in registers. */
#include "matmul.h"

enum { MAX_GROUPS = 2 };

PK_INLINE void add_term(vec *sums, int rows, matrix a, int64_t k, vec column) {
    UNROLLED for (int i = 0; i < rows; i++) {
        sums[i] = vec_fma(vec_splat(*submatrix(a, i, k).data), column, sums[i]);
    }
}

/* load_edge_columns, out of line: inlining it for each shape of tile would dominate the build's
 * time. Only a product of one row of `real`s inlines it, since that may be too small for a call. */
static OUT_OF_LINE void load_edge(vec *columns, pk_floats from, int64_t stride, int width,
                                  int steps) {
    if (pk_is_narrow(from))
        load_edge_columns(columns, (pk_floats){from.data, PK_BF16}, stride, width, steps);
    else
        load_edge_columns(columns, reals_at(from.data), stride, width, steps);
}

/* Computes `groups` groups of `width` columns, which start at `col` and are `spacing` apart. Each
 * holds one vector of sums for each row. Column j of b starts `j * stride` after `b`.
 *
 * So many columns at once are more streams than a hardware prefetcher follows. So it prefetches the
 * next groups itself, in the order of their memory and as fast as it reads these. */
PK_INLINE void skinny_microkernel(const gemm_block *p, pk_floats b, int64_t stride, int rows,
                                  int64_t col, int groups, int spacing, int width) {
    const matrix a = p->a;
    const pk_floats w = pk_floats_from(b, col * stride);
    const int64_t group_stride = spacing * stride;
    const int at_once = columns_at_once(pk_is_narrow(w));
    const bool whole = width == LANES && can_load_columns(w, stride);
    const bool prefetches = p->from_memory && col + groups * LANES < p->cols;
    uintptr_t next = (uintptr_t)pk_floats_from(w, prefetches ? groups * LANES * stride : 0).data;
    vec sums[MAX_GROUPS][SKINNY_ROWS];
    UNROLLED for (int g = 0; g < groups; g++) {
        UNROLLED for (int i = 0; i < rows; i++) {
            const real *c = submatrix(p->c, i, col + g * spacing).data;
            sums[g][i] = p->accumulate ? vec_load_n(c, width) : vec_splat(0);
        }
    }

    int64_t k = 0;
    for (; whole && k + at_once <= p->depth; k += at_once) {
        UNROLLED for (int g = 0; g < groups; g++) {
            vec columns[2 * QUAD];
            pk_floats from = pk_floats_from(w, g * group_stride + k);
            from.data = opaque(from.data);
            load_columns(columns, from, stride);
            UNROLLED for (int bytes = 0; bytes < LANES * 16; bytes += CACHE_LINE_BYTES) {
                if (prefetches) prefetch_to_l2((void *)(next + bytes));
            }
            next += LANES * 16;
            UNROLLED for (int q = 0; q < at_once; q++)
                add_term(sums[g], rows, a, k + q, columns[q]);
        }
    }
    for (; k < p->depth; k += LANES) {
        const int steps = (int)imin(LANES, p->depth - k);
        UNROLLED for (int g = 0; g < groups; g++) {
            vec columns[LANES];
            const pk_floats from = pk_floats_from(w, g * group_stride + k);
            if (rows == 1 && !pk_is_narrow(from))
                load_edge_columns(columns, from, stride, width, steps);
            else
                load_edge(columns, from, stride, width, steps);
            NOT_UNROLLED for (int q = 0; q < steps; q++)
                add_term(sums[g], rows, a, k + q, columns[q]);
        }
    }

    UNROLLED for (int g = 0; g < groups; g++, col += spacing) {
        UNROLLED for (int i = 0; i < rows; i++) store_sums(p, i, col, width, sums[g][i]);
    }
}

/* An FMA has a latency of four cycles, so two groups of columns are computed together. The
 * exception is a stride that is a multiple of 4 KiB, where one group already fills a set of L1. */
PK_INLINE void multiply_rows(const gemm_block *p, pk_floats b, int64_t b_stride, int rows) {
    const int64_t stride = b_stride * (int64_t)pk_itemsize((int)b.dtype), cols = p->cols;
    int64_t col = 0;
    /* In the last step the two groups may overlap, and compute some sums twice. */
    for (; stride % 4096 && col + LANES < cols; col += 2 * LANES)
        skinny_microkernel(p, b, b_stride, rows, col, 2, (int)imin(LANES, cols - col - LANES),
                           LANES);
    for (; col < cols; col += LANES)
        skinny_microkernel(p, b, b_stride, rows, col, 1, 0, (int)imin(LANES, cols - col));
}

PK_INLINE void multiply(const gemm_block *p, pk_floats b, int64_t b_stride) {
    switch (p->rows) {
    case 1: multiply_rows(p, b, b_stride, 1); break;
    case 2: multiply_rows(p, b, b_stride, 2); break;
    case 3: multiply_rows(p, b, b_stride, 3); break;
    case 4: multiply_rows(p, b, b_stride, 4); break;
    }
}

void gemm_skinny(const gemm_block *p, pk_operand b) {
    if (is_narrow(b))
        multiply(p, elements_from(b, true, 0, 0), b.col_stride);
    else
        multiply(p, elements_from(b, false, 0, 0), b.col_stride);
}
