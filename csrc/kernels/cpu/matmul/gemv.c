/* One row times a large matrix, as in sampling from a language model. Memory sets its speed, and a
 * core fetches most when the hardware prefetcher follows several streams that advance evenly. So it
 * takes a cache line from each of a few rows of b in turn, and keeps its sums in c. A thread's
 * part of a row may be too short for the prefetcher to start, so later rows are prefetched too. */
#include "matmul.h"

enum { STREAMS = 8, MAX_LINE_VECTORS = 2 * LINE_REALS / LANES };

/* Adds `terms` terms, from k on, to every sum. */
PK_INLINE void add_rows(const gemm_block *p, pk_floats b, int64_t b_step, int64_t k, int terms) {
    const int64_t cols = p->cols;
    b = pk_floats_from(b, k * b_step);
    real *c = p->c.data;
    vec a[STREAMS];
    UNROLLED for (int t = 0; t < terms; t++) a[t] = vec_splat(*submatrix(p->a, 0, k + t).data);

    int64_t col = 0;
    const int line = pk_is_narrow(b) ? 2 * LINE_REALS : LINE_REALS, vectors = line / LANES;
    const pk_floats later =
        pk_floats_from(b, k + 3 * STREAMS <= p->depth ? 2 * STREAMS * b_step : 0);
    for (; col + line <= cols; col += line) {
        vec sums[MAX_LINE_VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) sums[j] = vec_load(c + col + j * LANES);
        UNROLLED for (int t = 0; t < terms; t++) {
            prefetch_to_l2(pk_floats_from(later, t * b_step + col).data);
            UNROLLED for (int j = 0; j < vectors; j++) {
                sums[j] = vec_fma(a[t], vec_get(b, t * b_step + col + j * LANES, LANES), sums[j]);
            }
        }
        UNROLLED for (int j = 0; j < vectors; j++) vec_store(c + col + j * LANES, sums[j]);
    }
    for (; col < cols; col += LANES) {
        const int lanes = (int)imin(LANES, cols - col);
        vec sum = vec_load_n(c + col, lanes);
        UNROLLED for (int t = 0; t < terms; t++) {
            sum = vec_fma(a[t], vec_get(b, t * b_step + col, lanes), sum);
        }
        vec_store_n(c + col, sum, lanes);
    }
}

PK_INLINE void add_all_rows(const gemm_block *p, pk_floats b, int64_t b_step) {
    int64_t k = 0;
    for (; k + STREAMS <= p->depth; k += STREAMS) add_rows(p, b, b_step, k, STREAMS);
    for (; k < p->depth; k++) add_rows(p, b, b_step, k, 1);
}

void gemv(const gemm_block *p, pk_operand b) {
    real *c = p->c.data;
    if (!p->accumulate) memset(c, 0, p->cols * sizeof(real));
    if (is_narrow(b))
        add_all_rows(p, elements_from(b, true, 0, 0), b.row_stride);
    else
        add_all_rows(p, elements_from(b, false, 0, 0), b.row_stride);
    for (int64_t col = 0; p->n_links && col < p->cols; col += LANES) {
        const int lanes = (int)imin(LANES, p->cols - col);
        store_sums(p, 0, col, lanes, vec_load_n(c + col, lanes));
    }
}
