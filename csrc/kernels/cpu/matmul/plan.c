/* Chooses what to pack, the cache blocks, and each thread's share. */
#include "plan.h"

#include <stdlib.h>

enum {
    L2_REALS = (512 << 10) / sizeof(real),
    MAX_SHARED_ELEMENTS = (2 << 20) / sizeof(real),
    WAVE_ELEMENTS = 1 << 19, /* in the tiles of a wave */
    WAVE_BLOCKS = 4096,
    MAX_BAND_ROWS = 1024,
    SHALLOW_KC = 256,
    MAX_KC = VEC_BYTES == 64 ? 2 * SHALLOW_KC : SHALLOW_KC,
    PIPELINE_K_STEP = 128, /* terms of a block of `a` and a panel of b that stay in L1 together */
    BLOCK_CYCLES = 24000,
    MIN_SHARED_CYCLES = 32000
};

/* The block size, a multiple of `unit`, that cuts `total` into `count` nearly equal blocks. */
static int64_t even_block_size(int64_t total, int64_t count, int64_t unit) {
    return count == 1 ? total : round_up(count_blocks(total, count), unit);
}

static void read_shapes(matmul_plan *p, const pk_matmul_args *args) {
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
static bool is_compact(int64_t k, int64_t stride) {
    int64_t span = k * llabs(stride);
    return span <= L1_REALS / 2 || (llabs(stride) <= 4 * LINE_REALS && span <= 2 * L1_REALS);
}

/* Of the factors and the result, for one matrix of the batch. */
static double count_elements(const matmul_plan *p) {
    return (double)(p->m + p->n) * p->k + (double)p->m * p->n;
}

/* A core does two vector FMAs a cycle. Fetching b costs as much as SKINNY_ROWS more rows. */
static double count_cycles(const matmul_plan *p, const pk_matmul_args *args) {
    double cycles = (double)(p->m + SKINNY_ROWS) * round_up(p->n, LANES) * (p->k + 4) / (2 * LANES);
    /* Where k is short, the epilogue is most of the work. Its first output is counted above. */
    if (args->program) {
        const int operands = args->outs.count - 1 + args->extras.count;
        cycles += (double)p->m * p->n * pk_cycles_per_element(args->program, operands);
    }
    return cycles * p->batches;
}

/* Arranges a matrix's threads in a grid of bands of rows by ranges of columns, so that a cell takes
 * the least time. The grid may leave a few threads to steal. A tie goes to more bands, since the
 * kernels before and after this one split by rows. Sets the bands, and returns the ranges. */
static int64_t choose_grid(matmul_plan *p, int64_t threads) {
    /* A b that comes from memory arrives slowly in runs of under a page. So its rows are cut that
     * short only if `a` has too few rows for the threads. */
    const bool whole_pages =
        p->b.col_stride == 1 && p->k * p->n > 32 * L2_REALS && p->m >= 8 * MR * threads;
    const int64_t most_ranges =
        imin(threads, count_blocks(p->n, whole_pages ? PAGE_REALS : 2 * LANES));
    int64_t best = 1;
    double lowest = 0;
    for (int64_t ranges = 1; ranges <= most_ranges; ranges++) {
        const int64_t bands = imax(imin(threads / ranges, p->m / MR), 1);
        const double rows = (double)p->m / bands;
        const double cols = round_up(count_blocks(p->n, ranges), LANES);
        /* What a thread writes outside its own rows will have to move to another core. */
        const double moved = rows * cols / (p->k + 1) * (1 - 1.0 / ranges);
        /* For each term. Memory arrives at about 8 bytes a cycle. */
        const double cycles = rows * cols / (2 * LANES) + (rows + cols + moved) * sizeof(real) / 8;
        if (ranges == 1 || cycles < lowest) p->bands = bands, best = ranges, lowest = cycles;
    }
    return best;
}

/* Whether a panel of `a` takes a few bytes from each of kc cache lines that are far apart. */
static bool is_a_scattered(const matmul_plan *p) {
    return p->a.row_stride == 1 && !is_compact(p->k, p->a.col_stride);
}

/* Chooses the thread count and the bands, and returns the number of ranges of columns. */
static int64_t divide_among_threads(matmul_plan *p, const pk_matmul_args *args) {
    p->threads = 1, p->bands = 1, p->band_rows = p->m;
    if (args->threads == 1) return 1;
    /* Bands of rows each need all of b. For a small product, moving b and the results between cores
     * that share no cache takes longer than the arithmetic. */
    const double cycles = count_cycles(p, args);
    if (p->m > 2 * MR && cycles < MIN_SHARED_CYCLES && count_elements(p) < 4 * L1_REALS) return 1;
    p->threads = pk_threads_for(args->threads, cycles);
    if (p->threads <= p->batches) return 1;
    const int64_t ranges = choose_grid(p, count_blocks(p->threads, p->batches));
    /* The bands of a transposed `a` share no cache line, unless that would make them uneven. */
    const bool in_lines = p->a.row_stride == 1 && p->m >= 8 * LINE_REALS * p->bands;
    p->band_rows = even_block_size(p->m, p->bands, in_lines ? LINE_REALS : 2);
    p->bands = count_blocks(p->m, p->band_rows);
    return ranges;
}

/* The micro-kernel reads b nearly as fast in place, unless its rows fall in a few cache sets, or a
 * panel is narrower than a cache line. So a copy has to serve many rows, and gains nothing if the
 * rows of b are aligned and close together. */
static bool is_worth_packing_b(const matmul_plan *p) {
    const int64_t stride = llabs(p->b.row_stride);
    if (p->m <= 2 * MR || is_compact(p->k, stride)) return false;
    if (stride % PAGE_REALS == 0 || NR * sizeof(real) < CACHE_LINE_BYTES) return true;
    return p->band_rows > 256 && (stride % LINE_REALS || stride > PAGE_REALS / 4);
}

static void choose_packing(matmul_plan *p) {
    if (!p->k)
        p->b_access = B_IN_PLACE;
    else if (p->b.col_stride != 1)
        p->b_access = p->b.row_stride == 1 && p->m <= SKINNY_ROWS ? B_SKINNY : B_PACKED;
    else if (is_narrow(p->b)) /* the micro-kernel cannot read it */
        p->b_access = p->m == 1 ? B_STREAMED : B_PACKED;
    else if (p->m == 1 && p->n >= LINE_REALS && !is_compact(p->k, p->b.row_stride))
        p->b_access = B_STREAMED;
    else
        p->b_access = is_worth_packing_b(p) ? B_PACKED : B_IN_PLACE;
    /* A stride that is a multiple of a large power of two puts the lines of a panel in a few cache
     * sets, so each micro-tile fetches them again. Only the largest micro-tiles can hide that. */
    const int64_t period = VEC_BYTES == 64 ? 2 * PAGE_REALS : PAGE_REALS / (p->n > 8 * NR ? 4 : 1);
    const bool collides = is_a_scattered(p) && p->a.col_stride % period == 0;
    p->pack_a = p->a.row_stride == 1 && p->m > 2 * MR && (is_narrow(p->a) || collides);
}

/* Whether every matrix of the batch has the same b. */
static bool is_b_broadcast(const matmul_plan *p, const pk_matmul_args *args) {
    const pk_tensor *b = p->swapped ? args->a : args->b;
    for (int d = 0; d < b->rank - 2; d++)
        if (b->shape[d] > 1 && b->strides[d]) return false;
    return true;
}

/* Sharing costs a join and scratch. It pays if each matrix of a batch would pack the same b, or
 * several bands the same large part of it. */
static bool should_share_b(const matmul_plan *p, const pk_matmul_args *args, int64_t ranges) {
    const bool repeated = p->batches > 1 || (p->bands >= 4 && p->k * p->n >= ranges * 2 * L1_REALS);
    const int64_t room = imin(p->threads * L2_REALS / 2, MAX_SHARED_ELEMENTS);
    return repeated && (ranges == 1 || p->n >= ranges * NR) && p->k * round_up(p->n, NR) <= room &&
           is_b_broadcast(p, args);
}

/* Chooses kc and nc, so that a block of b stays in L2 while the rows of a band pass it. */
static void block_b(matmul_plan *p, int64_t ranges) {
    const bool packed = p->b_access == B_PACKED || p->b_access == B_SHARED;
    const bool reused = packed || (p->b_access == B_IN_PLACE && p->m > 2 * MR);
    const int64_t elements = p->b_access == B_PACKED ? PACKED_B_ELEMENTS : L2_REALS / 2;
    /* A larger kc means fewer passes over the sums, but a smaller nc. It would also scatter a panel
     * of `a` further, or have few rows wait for b in short runs. */
    const bool shallow = is_a_scattered(p) || (p->b.col_stride == 1 && p->band_rows <= 64);
    const int64_t max_kc = !reused ? p->k : imin(shallow ? SHALLOW_KC : MAX_KC, elements / NR);
    p->kc = even_block_size(p->k, count_blocks(p->k, max_kc), LINE_REALS);
    p->passes = count_blocks(p->k, p->kc);
    /* Few rows read a large b a few of its rows at a time, which a hardware prefetcher follows. */
    const bool streams = p->b_access == B_IN_PLACE && !reused && !is_compact(p->k, p->b.row_stride);
    p->k_step = streams ? 8 : p->kc;

    const bool fits = !reused || round_up(p->n, NR) * p->kc <= elements;
    const int64_t n_blocks =
        count_blocks(p->n, fits ? 4096 : imin(512, elements / p->kc / NR * NR));
    if (ranges == 1)
        p->nc = even_block_size(p->n, n_blocks, NR);
    else
        p->nc =
            even_block_size(p->n, round_up(n_blocks, ranges), p->b_access == B_SHARED ? NR : LANES);
    p->n_blocks = count_blocks(p->n, p->nc);
}

/* Chooses mc. Cuts the bands further where a task would be long, or a strip need much scratch. */
static void block_rows(matmul_plan *p, bool narrow_result) {
    int64_t max_rows = p->b_access == B_PACKED || p->passes > 1 ? MAX_BAND_ROWS : p->m;
    if (narrow_result && p->passes > 1)
        max_rows = imin(max_rows, imax(WAVE_ELEMENTS / p->threads / odd_lines(p->nc), 16 * MR));
    if (p->band_rows > max_rows) {
        p->band_rows = even_block_size(p->m, p->bands * ceil_div(p->band_rows, max_rows), 2);
        p->bands = ceil_div(p->m, p->band_rows);
    }
    /* A block of a scattered `a` is a whole number of cache lines wide. */
    p->mc = is_a_scattered(p) || p->pack_a ? 8 * MR : 2 * MR;
    const int64_t area = p->nc * (p->kc + 4);
    while (p->mc < p->band_rows && p->mc * area < BLOCK_CYCLES * 2 * LANES) p->mc *= 2;
    /* The last block takes up to MR - 1 extra rows, which would be too few for a block. */
    p->m_blocks = count_blocks(p->band_rows - (MR - 1), p->mc);
}

/* The gradient of a small layer's weight is a small result with a long k, and the kernels that
 * wrote its operands gave each thread a range of k. Fetching the other ranges would cost more than
 * the arithmetic. So each thread keeps its range, and blocks of sums move on to the next thread
 * after each pass. Returns whether the product is of this kind. */
static bool try_pipeline(matmul_plan *p, int threads) {
    if (threads == 1 || p->k < 2 * PIPELINE_K_STEP * threads || p->batches > 1) return false;
    const int64_t width =
        imax(imax(p->m, p->n), imax(llabs(p->a.col_stride), llabs(p->b.row_stride)));
    if (p->a.row_stride != 1 || p->b.col_stride != 1 || width > 4 * LINE_REALS) return false;
    p->mc = LINE_REALS, p->nc = NR;
    p->m_blocks = count_blocks(p->m, p->mc), p->n_blocks = count_blocks(p->n, p->nc);
    /* With fewer blocks, the threads would wait too long for the pipeline to fill and drain. */
    if (p->m_blocks * p->n_blocks < 2 * threads) return false;
    p->threads = threads, p->kc = count_blocks(p->k, threads), p->k_step = PIPELINE_K_STEP;
    p->passes = count_blocks(p->k, p->kc);
    p->b_access = B_IN_PLACE, p->pack_a = p->prefetch = false;
    p->bands = 1, p->band_rows = p->m;
    return true;
}

/* Sizes the packed `a` and the tiles of sums, and cuts the strips into waves. */
static void plan_scratch(matmul_plan *p, bool narrow_result) {
    const int64_t rows = imin(p->mc + MR - 1, p->band_rows);
    p->packed_a_size = p->pack_a         ? count_blocks(rows, MR) * packed_a_panel_size(p->kc)
                       : is_narrow(p->a) ? rows * odd_lines(p->kc)
                                         : 0;
    p->tile_stride = odd_lines(p->nc);
    p->tile_size = narrow_result ? rows * p->tile_stride : 0;
    p->strips_per_wave = p->strips = p->batches * p->bands * p->n_blocks;
    if (p->passes > 1 && !p->pipelined) {
        /* Threads in one strip would keep finding each other at work on their blocks. */
        p->threads = (int)imin(p->threads, p->strips);
        const int64_t blocks = narrow_result ? WAVE_ELEMENTS / p->tile_size : WAVE_BLOCKS;
        const int64_t each = imax(blocks / p->m_blocks / p->threads, 1);
        p->strips_per_wave = imin(p->strips, each * p->threads);
    }
    p->tiles = !narrow_result ? 0 : p->passes > 1 ? p->strips_per_wave * p->m_blocks : p->threads;
}

bool plan_matmul(matmul_plan *p, const pk_matmul_args *args) {
    read_shapes(p, args);
    if (!p->batches || !p->m || !p->n) return false;
    const bool narrow_result = is_narrow(last_axes(pk_at(args->outs, 0)));
    const bool any_narrow = narrow_result || is_narrow(p->a) || is_narrow(p->b);
    p->pipelined = !any_narrow && try_pipeline(p, args->threads);
    if (!p->pipelined) {
        const int64_t ranges = divide_among_threads(p, args);
        choose_packing(p);
        if (p->b_access == B_PACKED && should_share_b(p, args, ranges)) p->b_access = B_SHARED;
        block_b(p, ranges);
        block_rows(p, narrow_result);
        p->prefetch = count_elements(p) > L2_REALS;
    }
    p->tasks_per_pass = p->b_access == B_PACKED ? 1 : p->m_blocks;
    plan_scratch(p, narrow_result);
    return true;
}
