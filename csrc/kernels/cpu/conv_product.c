/* The product of conv.h, in tiles whose sums stay in registers. */
#include "conv.h"

/* A block of terms keeps its part of `right` in L1. Each block is summed from zero, in order, so a
 * result's bits depend on the number of terms and on nothing around it. */
enum { BLOCK_TERMS = VEC_BYTES == 64 ? 192 : 320 };

/* A tile has a general register for each row, and a vector register for each sum. */
enum { MOST_ROWS = 8, ROWS_OF_PAIRS = VEC_BYTES == 64 ? MOST_ROWS : 6 };

typedef struct {
    int rows, vectors;
    bool narrow;
} tile_shape;

VEC_INLINE void tile(const conv_product *p, int64_t first, int count, tile_shape t) {
    const real *from[MOST_ROWS], *right = p->right;
    vec sums[MOST_ROWS][CONV_MAX_WIDTH / LANES];
    UNROLLED for (int r = 0; r < t.rows; r++) {
        from[r] = p->source + p->rows[first + (r < count ? r : 0)];
        __asm__("" : "+r"(from[r])); /* a register each: then a load needs no addition */
        UNROLLED for (int v = 0; v < t.vectors; v++) sums[r][v] = (vec){0};
    }
    const int64_t *term = p->terms, *end = term + p->n_terms;
#pragma GCC unroll 2
    for (; term < end; term++, right += t.vectors * LANES) {
        UNROLLED for (int r = 0; r < t.rows; r++) {
            vec left = t.narrow ? vec_load(from[r] + *term) : vec_splat(from[r][*term]);
            UNROLLED for (int v = 0; v < t.vectors; v++) sums[r][v] =
                vec_fma(left, vec_load(right + v * LANES), sums[r][v]);
        }
    }
    UNROLLED for (int r = 0; r < t.rows; r++) {
        if (r >= count) break;
        real *to = p->cells + (p->places ? p->places[first + r] : (first + r) * t.vectors * LANES);
        const real *start = p->start ? p->start : to;
        UNROLLED for (int v = 0; v < t.vectors; v++)
            vec_store(to + v * LANES, vec_load(start + v * LANES) + sums[r][v]);
    }
}

VEC_INLINE void block(const conv_product *p, tile_shape t) {
    int64_t row = 0;
    for (; row + t.rows <= p->n_rows; row += t.rows) tile(p, row, t.rows, t);
    if (row < p->n_rows) tile(p, row, (int)(p->n_rows - row), t);
}

void conv_multiply(const conv_plan *plan, conv_product p) {
    int64_t left = p.n_terms, size = ceil_div(left, at_least(ceil_div(left, BLOCK_TERMS), 1));
    do {
        p.n_terms = at_most(size, left);
        if (plan->cell > 1)
            block(&p, (tile_shape){MOST_ROWS, 1, true});
        else if (plan->width == LANES)
            block(&p, (tile_shape){MOST_ROWS, 1, false});
        else
            block(&p, (tile_shape){ROWS_OF_PAIRS, 2, false});
        p.start = NULL;
        p.terms += p.n_terms;
        p.right += p.n_terms * plan->width;
    } while ((left -= p.n_terms) > 0);
}
