/* What a recurrence's forward and backward share. Each time step is one product by the same
 * matrix, which is packed once, and one pass of the cell over the rows. This file divides that work
 * among the threads. */
#ifndef PK_RECURRENCE_H
#define PK_RECURRENCE_H

#include <string.h>

#include "cpu/map/steps.h"
#include "cpu/matmul/matmul.h"
#include "cpu/ranges.h"
#include "cpu/scratch.h"

#define EACH_UNIT(j, begin, end) VECTORISED for (int64_t j = begin; j < end; j++)
#include "shared/cells.h"

enum {
    CACHED_WEIGHTS = (256 << 10) / sizeof(real), /* half of a small L2 cache */
    SWEEP_ROWS = 8 * MR,                         /* the most rows that go through time together */
    CELL_CYCLES = 12                             /* for each element of the state */
};

typedef struct recurrence recurrence;

/* Steps are numbered in the order in which they run, which may be the reverse of time. */
struct recurrence {
    const void *args;
    int64_t steps, batch, width; /* `width` is that of the state */
    matrix b;                    /* (depth, cols) */
    int64_t depth, cols;
    real *packed;
    real *work; /* one row for each of the batch */
    /* Fills in a, c and the links of a step's product, from row 0. */
    void (*describe)(const recurrence *r, int64_t step, gemm_block *product);
    void (*cell)(const recurrence *r, int64_t step, int64_t row);
    bool cell_first; /* before the product, and not after it */
    int64_t step, tasks;
};

static inline void lay_out(recurrence *r, scratch_allocator *scratch, int64_t work_width) {
    r->packed = scratch_alloc(scratch, r->depth * round_up(r->cols, NR), sizeof(real));
    r->work = scratch_alloc(scratch, r->batch * work_width, sizeof(real));
}

static inline void multiply(const recurrence *r, int64_t step, int64_t row, int64_t rows,
                            int64_t first_col, int64_t end_col) {
    const int64_t block = imax(CACHED_WEIGHTS / r->depth / NR, 1) * NR;
    for (int64_t col = first_col; col < end_col; col += block) {
        gemm_block p = {.rows = rows, .cols = imin(block, end_col - col), .depth = r->depth};
        r->describe(r, step, &p);
        p.a = submatrix(p.a, row, 0), p.c = submatrix(p.c, row, col);
        for (int i = 0; i < p.n_links; i++)
            p.links[i].other = submatrix(p.links[i].other, row, col);
        p.b = (matrix){r->packed + col * r->depth, NR, 1}, p.b_panel_stride = NR * r->depth;
        gemm_macrokernel(&p);
    }
}

static inline void pack_columns(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const recurrence *r = context;
    gemm_pack_b(r->packed + begin * r->depth, as_operand(submatrix(r->b, 0, begin)), r->depth,
                end - begin);
}

static inline void multiply_columns(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const recurrence *r = context;
    multiply(r, r->step, 0, r->batch, begin, end);
}

static inline void run_cells(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const recurrence *r = context;
    for (int64_t row = begin; row < end; row++) r->cell(r, r->step, row);
}

/* Takes some rows through all the steps. Rows are independent, so no thread waits for another. */
static inline void sweep_rows(void *context, int64_t task, int worker) {
    recurrence r = *(const recurrence *)context;
    const int64_t begin = r.batch * task / r.tasks, end = r.batch * (task + 1) / r.tasks;
    for (r.step = 0; r.step < r.steps; r.step++) {
        if (r.cell_first) run_cells(&r, begin, end, worker);
        multiply(&r, r.step, begin, end - begin, 0, r.cols);
        if (!r.cell_first) run_cells(&r, begin, end, worker);
    }
}

static inline void run_steps(recurrence *r, int threads) {
    if (!r->steps || !r->batch || !r->width) return;
    for_ranges(threads, r->cols, NR, (double)r->depth, pack_columns, r);
    const double column_cycles = (double)(r->batch + SKINNY_ROWS) * r->depth / (2 * LANES);
    if (r->depth * r->cols <= CACHED_WEIGHTS || r->batch >= threads * 2 * MR) {
        threads = (int)imin(pk_threads_for(threads, column_cycles * r->cols * r->steps), r->batch);
        r->tasks = imin(round_up(ceil_div(r->batch, SWEEP_ROWS), threads), r->batch);
        pk_parallel(threads, r->tasks, sweep_rows, r);
        return;
    }
    /* Few rows would each fetch all of a large matrix, so the threads divide its columns. */
    const double row_cycles = (double)CELL_CYCLES * r->width;
    for (r->step = 0; r->step < r->steps; r->step++) {
        if (r->cell_first) for_ranges(threads, r->batch, 1, row_cycles, run_cells, r);
        for_ranges(threads, r->cols, NR, column_cycles, multiply_columns, r);
        if (!r->cell_first) for_ranges(threads, r->batch, 1, row_cycles, run_cells, r);
    }
}

/* Row `row` at time `t` of an optional (time, batch, n) tensor. */
static inline real *row_at(const pk_tensor *x, int64_t t, int64_t row) {
    return x->data ? (real *)x->data + (t * x->shape[1] + row) * x->shape[2] : NULL;
}

static inline bool is_padding(const pk_tensor *mask, int64_t t, int64_t row) {
    return mask->data && !((const uint8_t *)mask->data)[t * mask->shape[1] + row];
}

static inline void copy_reals(real *to, const real *from, int64_t count) {
    if (count) memcpy(to, from, count * sizeof(real));
}

#endif
