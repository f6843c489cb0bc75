/* The implicit GEMM of conv.h, in micro-tiles whose sums stay in registers. */
#include "conv.h"

/* A micro-tile needs a general register for each row, and a vector register for each sum. */
enum { CONV_MR = 8, CONV_MR_TWO_VECTORS = VEC_BYTES == 64 ? CONV_MR : 6 };

typedef struct {
    int rows, vectors;
    bool group_per_lane;
} conv_micro_tile;

VEC_INLINE void microkernel(const conv_gemm_operands *p, int64_t first, int count,
                            conv_micro_tile t) {
    const real *from[CONV_MR], *b = p->b;
    vec sums[CONV_MR][CONV_MAX_NR / LANES];
    UNROLLED for (int r = 0; r < t.rows; r++) {
        from[r] = p->a + p->a_rows[first + (r < count ? r : 0)];
        __asm__("" : "+r"(from[r])); /* in its own register, a load needs no addition */
        UNROLLED for (int v = 0; v < t.vectors; v++) sums[r][v] = (vec){0};
    }
    const int64_t *term = p->a_cols, *end = term + p->k;
#pragma GCC unroll 2
    for (; term < end; term++, b += t.vectors * LANES) {
        UNROLLED for (int r = 0; r < t.rows; r++) {
            vec a = t.group_per_lane ? vec_load(from[r] + *term) : vec_splat(from[r][*term]);
            UNROLLED for (int v = 0; v < t.vectors; v++) {
                sums[r][v] = vec_fma(a, vec_load(b + v * LANES), sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < t.rows; r++) {
        if (r >= count) break;
        real *to = p->c + (p->c_rows ? p->c_rows[first + r] : (first + r) * t.vectors * LANES);
        const real *initial = p->initial ? p->initial : to;
        UNROLLED for (int v = 0; v < t.vectors; v++)
            vec_store(to + v * LANES, vec_load(initial + v * LANES) + sums[r][v]);
    }
}

VEC_INLINE void macrokernel(const conv_gemm_operands *p, conv_micro_tile t) {
    int64_t row = 0;
    for (; row + t.rows <= p->m; row += t.rows) microkernel(p, row, t.rows, t);
    if (row < p->m) microkernel(p, row, (int)(p->m - row), t);
}

/* Each block of terms keeps its part of b in L1. It is summed from zero, and then added to c. */
void conv_gemm(const conv_plan *plan, conv_gemm_operands p) {
    int64_t left = p.k, kc = pk_conv_block(left);
    do {
        p.k = imin(kc, left);
        if (plan->groups_per_block > 1)
            macrokernel(&p, (conv_micro_tile){CONV_MR, 1, true});
        else if (plan->nr == LANES)
            macrokernel(&p, (conv_micro_tile){CONV_MR, 1, false});
        else
            macrokernel(&p, (conv_micro_tile){CONV_MR_TWO_VECTORS, 2, false});
        p.initial = NULL;
        p.a_cols += p.k;
        p.b += p.k * plan->nr;
    } while ((left -= p.k) > 0);
}
