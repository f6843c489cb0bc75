/* Cuts a product into cache blocks and tasks. Each result is one chain of FMAs in the order of k
 * whatever is chosen here, so no choice changes its bits. */
#ifndef PK_MATMUL_PLAN_H
#define PK_MATMUL_PLAN_H

#include <stdlib.h>

#include "map.h"
#include "matmul.h"
#include "pool.h"

typedef enum {
    B_PACKED,
    B_IN_PLACE, /* b is small, or few rows of `a` use it */
    B_SKINNY,   /* b is transposed, and few rows of `a` use it */
    B_STREAMED  /* b is large, and one row of `a` uses it */
} b_access_mode;

/* A pass is one parallel loop that adds kc terms to every sum. The rows of each matrix are divided
 * among the threads in bands. A task is one block of mc x nc results. Tasks are numbered by batch,
 * then band, then n block, then m block within the band. A thread's share is thus one rectangle,
 * and its consecutive tasks reuse one packed block of b. */
typedef struct {
    int64_t batches, m, n, k;
    pk_operand a, b;
    bool swapped; /* computes the transposed product, b.T @ a.T */
    bool pack_a, prefetch;
    bool pipelined; /* each thread has its own range of k: see try_pipeline */
    b_access_mode b_access;
    int threads;
    int64_t kc, k_step; /* a task calls the macro-kernel for k_step of its kc terms at a time */
    int64_t bands, band_rows, n_blocks, nc, m_blocks, mc;
    int64_t n_blocks_per_thread;
    /* A thread's scratch, in elements: a packed_b_tag, then b, then `a`, packed or widened. */
    int64_t packed_b_size, thread_scratch_size;
    /* A narrow result cannot hold partial sums, so each task keeps them in a tile of scratch. With
     * one pass, a thread needs one tile. With more, the tasks run in waves of `tiles` tasks, and
     * each wave makes all its passes. */
    int64_t tiles, tile_size, tile_stride;
} matmul_plan;

/* The part of the product that one task computes. */
typedef struct {
    int64_t batch, n_block, m_block;
    int64_t row, col, rows, cols; /* the last band may be short, and leave a task no rows */
    int64_t rows_left;            /* in the band, from `row` on */
} task_bounds;

enum {
    PACKED_B_ELEMENTS = (256 << 10) / sizeof(real), /* half of a small L2 cache */
    L1_ELEMENTS = (32 << 10) / sizeof(real),
    MAX_KC = VEC_BYTES == 64 ? 512 : 1024, /* leaves a packed block of b two panels wide */
    PIPELINE_K_STEP = 128, /* terms of a block of `a` and a panel of b that stay in L1 together */
    WAVE_ELEMENTS = 1 << 19,
    TASK_CYCLES = 16000,
    MIN_SHARED_CYCLES = 32000
};

/* At least one. Most products are a single block, and skip the division. */
static inline int64_t count_blocks(int64_t total, int64_t size) {
    return total <= size ? 1 : ceil_div(total, size);
}

/* The block size, a multiple of `unit`, that cuts `total` into `count` nearly equal blocks. */
static inline int64_t even_block_size(int64_t total, int64_t count, int64_t unit) {
    return count == 1 ? total : round_up(count_blocks(total, count), unit);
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

static inline void read_shapes(matmul_plan *p, const pk_matmul_args *args) {
    const pk_tensor *out = pk_at(args->outs, 0), *a = args->a;
    p->batches = 1;
    for (int d = 0; d < out->rank - 2; d++) p->batches *= out->shape[d];
    p->m = out->shape[out->rank - 2];
    p->n = out->shape[out->rank - 1];
    p->k = a->shape[a->rank - 1];
    p->a = last_axes(a);
    p->b = last_axes(args->b);
    /* A result of one column would use one lane of each vector. Transposed, it uses them all. */
    p->swapped = p->n == 1 && last_axes(out).row_stride == 1;
    if (p->swapped) {
        pk_operand left = transposed(p->b);
        p->b = transposed(p->a), p->a = left;
        p->n = p->m, p->m = 1;
    }
    if (p->n == 1) p->b.col_stride = 1;
}

/* Whether k short reads, this many elements apart, stay in the nearest caches without packing. */
static inline bool is_compact(int64_t k, int64_t stride) {
    int64_t span = k * llabs(stride);
    return span <= L1_ELEMENTS / 2 || (llabs(stride) <= 4 * LINE_REALS && span <= 2 * L1_ELEMENTS);
}

/* Chooses which operands to pack, and kc. */
static inline void choose_packing(matmul_plan *p) {
    bool small_b = is_compact(p->k, p->b.row_stride);
    if (p->k && is_narrow(p->b) && p->b.col_stride == 1) /* the micro-kernel cannot read it */
        p->b_access = p->m == 1 ? B_STREAMED : B_PACKED;
    else if (p->k == 0 || (p->b.col_stride == 1 && (small_b || p->m <= 2 * MR)))
        p->b_access = p->m == 1 && !small_b && p->n >= LINE_REALS ? B_STREAMED : B_IN_PLACE;
    else
        p->b_access = p->b.row_stride == 1 && p->m <= SKINNY_ROWS ? B_SKINNY : B_PACKED;
    /* Where `a` is contiguous along k, it is read in place. Otherwise a panel takes a few bytes
     * from each of many cache lines, which a power-of-two stride maps to only a few cache sets. */
    bool worth_packing = p->n > 8 * LANES && p->k * llabs(p->a.col_stride) > L1_ELEMENTS / 2;
    p->pack_a = p->a.row_stride == 1 && p->m > 2 * MR &&
                (is_narrow(p->a) || worth_packing || !is_compact(p->k, p->a.col_stride));

    /* A larger kc means a smaller nc. That is best while `a` is read in place. But with few rows,
     * fetching b is the bottleneck, and a small nc would fetch it in short runs. */
    int64_t max_kc = p->b_access == B_PACKED ? MAX_KC : p->k;
    if (p->pack_a || (p->b_access == B_PACKED && p->b.col_stride == 1 && p->m <= 64)) max_kc = 256;
    p->k_step = p->kc = even_block_size(p->k, count_blocks(p->k, max_kc), LINE_REALS);
    /* A large unpacked b is read a few rows at a time, which the hardware prefetcher can follow. */
    if (p->b_access == B_IN_PLACE && !small_b) p->k_step = 8;
}

/* Arranges the threads in a grid of row bands by column ranges, so that each reads the least
 * memory. A tie goes to more bands, since the kernels before and after this one split by rows. */
static inline int count_bands(const matmul_plan *p, int threads) {
    int best = 1;
    double lowest = 0;
    for (int bands = 1; bands <= threads && (bands == 1 || p->m >= bands * 2 * MR); bands++) {
        if (threads % bands) continue;
        double reads = (double)p->m / bands + (double)p->n * bands / threads;
        /* What a thread writes outside its own rows will have to move to another core. */
        reads += (double)p->m * p->n / (p->k + 1) * (threads - bands) / threads / threads;
        if (bands == 1 || reads <= lowest) best = bands, lowest = reads;
    }
    return best;
}

/* Chooses the thread count, the bands, nc and mc. */
static inline void partition(matmul_plan *p, const pk_matmul_args *args) {
    /* A core does two vector FMAs a cycle. Fetching b costs as much as SKINNY_ROWS more rows. */
    double row_cycles = (double)p->n * (p->kc + 4) / (2 * LANES);
    double cycles = row_cycles * (p->m + SKINNY_ROWS);
    /* Where k is short, the epilogue is most of the work. Its first output is counted above. */
    if (args->program && args->threads > 1) {
        const int operands = args->outs.count - 1 + args->extras.count;
        cycles += (double)p->m * p->n * pk_cycles_per_element(args->program, operands);
    }
    cycles *= p->batches;
    /* Bands of rows each need all of b. For a small product, moving b and the results between cores
     * that share no cache takes longer than the arithmetic. */
    const bool alone = p->m > 2 * MR && cycles < MIN_SHARED_CYCLES;
    p->threads = alone ? 1 : pk_threads_for(args->threads, cycles);
    int threads_per_matrix = (int)count_blocks(p->threads, p->batches);
    p->bands = threads_per_matrix > 1 ? count_bands(p, threads_per_matrix) : 1;
    p->band_rows = even_block_size(p->m, p->bands, p->pack_a ? LINE_REALS : 2);

    int64_t max_nc = 4096;
    if (p->b_access == B_PACKED) max_nc = imin(512, PACKED_B_ELEMENTS / p->kc / NR * NR);
    int64_t n_blocks = count_blocks(p->n, max_nc);
    if (threads_per_matrix > 1) n_blocks = round_up(n_blocks, threads_per_matrix / p->bands);
    p->nc = even_block_size(p->n, n_blocks, NR);
    p->n_blocks = count_blocks(p->n, p->nc);
    p->n_blocks_per_thread = count_blocks(p->n_blocks, threads_per_matrix / p->bands);
    p->prefetch = (p->m + p->n) * p->k + p->m * p->n > 2 * PACKED_B_ELEMENTS;

    /* When `a` is packed, mc is a whole number of cache lines. */
    p->mc = p->pack_a ? 48 : 2 * MR;
    int64_t area = p->nc * (p->kc + 4);
    while (p->mc < p->band_rows && p->mc * area < TASK_CYCLES * 2 * LANES) p->mc *= 2;
    /* The last block takes up to MR - 1 extra rows, which would be too few for a task. */
    p->m_blocks = count_blocks(p->band_rows - (MR - 1), p->mc);
}

/* The gradient of a narrow layer's weight is a small result with a long k, and the kernels that
 * wrote its operands gave each thread a range of k. Fetching the other ranges would cost more than
 * the arithmetic. So each thread keeps its range, and blocks of sums move on to the next thread
 * after each pass. Returns whether the product is of this kind. */
static inline bool try_pipeline(matmul_plan *p, int threads) {
    if (threads == 1 || p->k < 2 * PIPELINE_K_STEP * threads || p->batches > 1) return false;
    const int64_t width =
        imax(imax(p->m, p->n), imax(llabs(p->a.col_stride), llabs(p->b.row_stride)));
    if (p->a.row_stride != 1 || p->b.col_stride != 1 || width > 4 * LINE_REALS) return false;
    p->mc = LINE_REALS, p->nc = NR;
    p->m_blocks = count_blocks(p->m, p->mc), p->n_blocks = count_blocks(p->n, p->nc);
    /* With fewer blocks, the threads would wait too long for the pipeline to fill and drain. */
    if (p->m_blocks * p->n_blocks < 2 * threads) return false;
    p->threads = threads, p->kc = count_blocks(p->k, threads), p->k_step = PIPELINE_K_STEP;
    p->b_access = B_IN_PLACE, p->pack_a = p->prefetch = false;
    p->bands = 1, p->band_rows = p->m;
    return true;
}

static inline int64_t count_tasks(const matmul_plan *p) {
    return p->batches * p->bands * p->n_blocks * p->m_blocks;
}

static inline void plan_scratch(matmul_plan *p, bool narrow_result) {
    const int64_t rows = imin(p->mc + MR - 1, p->band_rows);
    p->packed_b_size =
        p->b_access == B_PACKED ? round_up(round_up(p->nc, NR) * p->kc, LINE_REALS) : 0;
    p->thread_scratch_size = p->packed_b_size;
    if (p->pack_a)
        p->thread_scratch_size += count_blocks(rows, MR) * packed_a_panel_size(p->kc);
    else if (is_narrow(p->a))
        p->thread_scratch_size += rows * padded_length(p->kc);
    if (p->thread_scratch_size) p->thread_scratch_size += LINE_REALS;

    p->tiles = p->tile_size = 0;
    if (!narrow_result) return;
    p->tile_stride = padded_length(p->nc), p->tile_size = rows * p->tile_stride;
    p->tiles = p->threads;
    if (p->kc >= p->k) return;
    const int64_t most = imax(WAVE_ELEMENTS / p->tile_size, 4 * p->threads);
    p->tiles = count_blocks(count_tasks(p), count_blocks(count_tasks(p), most));
}

/* Returns false if the product is empty. */
static inline bool make_plan(matmul_plan *p, const pk_matmul_args *args) {
    read_shapes(p, args);
    if (!p->batches || !p->m || !p->n) return false;
    const bool narrow_result = is_narrow(last_axes(pk_at(args->outs, 0)));
    const bool any_narrow = narrow_result || is_narrow(p->a) || is_narrow(p->b);
    p->pipelined = !any_narrow && try_pipeline(p, args->threads);
    if (!p->pipelined) {
        choose_packing(p);
        partition(p, args);
    }
    plan_scratch(p, narrow_result);
    return true;
}

/* Removes the lowest digit, in base `count`, from a task's number, and returns it. */
static inline int64_t next_digit(int64_t *task, int64_t count) {
    if (count == 1) return 0;
    int64_t digit = *task % count;
    *task /= count;
    return digit;
}

static inline task_bounds bounds_of_task(const matmul_plan *p, int64_t task) {
    task_bounds at;
    at.m_block = next_digit(&task, p->m_blocks);
    at.n_block = next_digit(&task, p->n_blocks);
    const int64_t band_start = next_digit(&task, p->bands) * p->band_rows;
    at.batch = task;
    at.row = band_start + at.m_block * p->mc;
    at.col = at.n_block * p->nc;
    at.rows_left = imin(band_start + p->band_rows, p->m) - at.row;
    at.rows = at.m_block == p->m_blocks - 1 ? at.rows_left : imin(p->mc, at.rows_left);
    at.cols = imin(p->nc, p->n - at.col);
    return at;
}

#endif
