/* How a product is cut into cache blocks and tasks. Each result is one chain of FMAs in the order
 * of k whatever the plan, so no plan changes its bits. */
#ifndef PK_MATMUL_PLAN_H
#define PK_MATMUL_PLAN_H

#include "matmul.h"
#include "pool.h"

typedef enum {
    B_PACKED,   /* each task packs its block of b in its thread's buffer */
    B_SHARED,   /* the threads first pack all of b together */
    B_IN_PLACE, /* packing b would not pay */
    B_SKINNY,   /* b is transposed, and few rows of `a` use it */
    B_STREAMED  /* b is large, and one row of `a` uses it */
} b_access_mode;

enum { PACKED_B_ELEMENTS = PK_THREAD_BUFFER_BYTES / sizeof(real) };

/* A strip is a band of rows by nc columns of one matrix of the batch. Its blocks have mc rows. A
 * pass adds kc terms to the sums of a strip. A task is one pass over one block, or over all the
 * blocks of the strip if it has to pack b for them.
 *
 * Tasks are numbered by batch, then band, then n block, then pass, then m block. So a thread's
 * share is a few whole strips, and its consecutive blocks use the same kc x nc block of b. */
typedef struct {
    int64_t batches, m, n, k;
    pk_operand a, b;
    bool swapped; /* computes the transposed product, b.T @ a.T */
    bool pack_a, prefetch;
    bool pipelined; /* each thread has its own pass: see try_pipeline */
    b_access_mode b_access;
    int threads;
    int64_t passes, kc;
    int64_t k_step; /* a task calls the macro-kernel for this many of its terms at a time */
    int64_t bands, band_rows, n_blocks, nc, m_blocks, mc;
    int64_t tasks_per_pass;
    /* Between its passes a block has a counter in scratch, and perhaps a tile. To bound that
     * memory, the strips run in waves of this many. */
    int64_t strips, strips_per_wave;
    /* A narrow result cannot hold partial sums, so they are in a tile of scratch: one for each
     * thread if there is one pass, or else one for each block of a wave. */
    int64_t tiles, tile_size, tile_stride;
    int64_t packed_a_size; /* elements of scratch for each thread, where `a` is packed or widened */
} matmul_plan;

/* Returns false if the product is empty. */
#define plan_matmul PK_SYMBOL(plan_matmul)
bool plan_matmul(matmul_plan *p, const pk_matmul_args *args);

typedef struct {
    int64_t strip, pass, m_block;
} block_place;

/* The part of the product that one pass adds to one block. */
typedef struct {
    int64_t batch, row, col, first_term;
    int64_t rows, cols, depth; /* the last band may be short, and leave a block no rows */
} block_bounds;

/* At least one. Most products are a single block, and skip the division. */
static inline int64_t count_blocks(int64_t total, int64_t size) {
    return total <= size ? 1 : ceil_div(total, size);
}

/* The last two axes. One that is missing or of length 1 has stride 0, and so broadcasts. */
static inline pk_operand last_axes(const pk_tensor *t) {
    int r = t->rank;
    return (pk_operand){t->data, t->dtype, r > 1 && t->shape[r - 2] > 1 ? t->strides[r - 2] : 0,
                        r > 0 && t->shape[r - 1] > 1 ? t->strides[r - 1] : 0};
}

static inline pk_operand transposed(pk_operand x) {
    return (pk_operand){x.data, x.dtype, x.col_stride, x.row_stride};
}

/* Removes the lowest digit, in base `count`, from a task's number, and returns it. */
static inline int64_t next_digit(int64_t *task, int64_t count) {
    if (count == 1) return 0;
    int64_t digit = *task % count;
    *task /= count;
    return digit;
}

static inline block_bounds bounds_of(const matmul_plan *p, block_place place) {
    block_bounds at;
    at.col = next_digit(&place.strip, p->n_blocks) * p->nc;
    const int64_t band_start = next_digit(&place.strip, p->bands) * p->band_rows;
    at.batch = place.strip, at.row = band_start + place.m_block * p->mc,
    at.first_term = place.pass * p->kc;
    at.rows = imin(band_start + p->band_rows, p->m) - at.row;
    if (place.m_block < p->m_blocks - 1) at.rows = imin(p->mc, at.rows);
    at.cols = imin(p->nc, p->n - at.col), at.depth = imin(p->kc, p->k - at.first_term);
    return at;
}

#endif
