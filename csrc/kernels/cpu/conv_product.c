/* The product of conv.h, in tiles whose sums stay in registers. */
#include "conv.h"

/* A block of terms keeps its part of `right` in L1. Each block is summed from zero, in order, so a
 * result's bits depend on the number of terms and on nothing around it. */
enum { TILE_ROWS = 6, BLOCK_TERMS = 320 };

VEC_INLINE void tile(const conv_product *p, int64_t first, int count, bool narrow) {
    const int vectors = narrow ? 1 : CONV_MAX_WIDTH / LANES;
    const real *from[TILE_ROWS], *right = p->right;
    vec sums[TILE_ROWS][CONV_MAX_WIDTH / LANES];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        from[r] = p->source + p->rows[first + (r < count ? r : 0)];
        __asm__("" : "+r"(from[r])); /* a register each: then a load needs no addition */
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vec){0};
    }
    const int64_t *term = p->terms, *end = term + p->n_terms;
#pragma GCC unroll 2
    for (; term < end; term++, right += vectors * LANES) {
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            vec left = narrow ? vec_load(from[r] + *term) : vec_splat(from[r][*term]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] =
                vec_fma(left, vec_load(right + v * LANES), sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        if (r >= count) break;
        real *to = p->cells + (p->places ? p->places[first + r] : (first + r) * vectors * LANES);
        const real *start = p->start ? p->start : to;
        UNROLLED for (int v = 0; v < vectors; v++)
            vec_store(to + v * LANES, vec_load(start + v * LANES) + sums[r][v]);
    }
}

VEC_INLINE void block(const conv_product *p, bool narrow) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= p->n_rows; row += TILE_ROWS) tile(p, row, TILE_ROWS, narrow);
    if (row < p->n_rows) tile(p, row, (int)(p->n_rows - row), narrow);
}

void conv_multiply(const conv_plan *plan, conv_product p) {
    int64_t left = p.n_terms, size = ceil_div(left, at_least(ceil_div(left, BLOCK_TERMS), 1));
    do {
        p.n_terms = at_most(size, left);
        if (plan->cell > 1)
            block(&p, true);
        else
            block(&p, false);
        p.start = NULL;
        p.terms += p.n_terms;
        p.right += p.n_terms * plan->width;
    } while ((left -= p.n_terms) > 0);
}
