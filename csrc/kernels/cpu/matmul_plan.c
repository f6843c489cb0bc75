/* Chooses what to pack, the cache blocks, and each thread's share. */
#include "matmul_plan.h"

#include <stdlib.h>

#include "pool.h"

enum {
    L1_ELEMENTS = (32 << 10) / sizeof(real),
    B_BLOCK_ELEMENTS = (256 << 10) / sizeof(real),  /* half of a small L2 cache */
    ALL_PACKED_ELEMENTS = (2 << 20) / sizeof(real), /* of b, for all threads together */
    WAVE_ELEMENTS = 1 << 19,                        /* in the tiles of a wave */
    WAVE_BLOCKS = 4096,
    PAGE_ELEMENTS = 4096 / sizeof(real),
    MIN_KC = 128,
    MAX_KC = VEC_BYTES == 64 ? 512 : 1024, /* leaves a block of b two panels wide */
    PIPELINE_K_STEP = 128, /* terms of a block of `a` and a panel of b that stay in L1 together */
    TASK_CYCLES = 16000,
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
    return span <= L1_ELEMENTS / 2 || (llabs(stride) <= 4 * LINE_REALS && span <= 2 * L1_ELEMENTS);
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

/* Arranges a matrix's threads in a grid of bands of rows by ranges of columns, so that each reads
 * the least memory. A tie goes to more bands, since the kernels before and after this one split by
 * rows. Sets the bands, and returns the number of ranges. */
static int64_t choose_grid(matmul_plan *p, int64_t threads) {
    const int64_t most_bands = count_blocks(p->m - (MR - 1), MR);
    /* A b that comes from memory arrives slowly in runs of under a page. So its rows are cut that
     * short only if `a` has too few rows for the threads. */
    const bool whole_pages =
        p->b.col_stride == 1 && p->k * p->n > 8 * ALL_PACKED_ELEMENTS && p->m >= 8 * MR * threads;
    const int64_t most_ranges = count_blocks(p->n, whole_pages ? PAGE_ELEMENTS : 2 * LANES);
    int64_t best = 1;
    double lowest = 0;
    for (int64_t ranges = 1; ranges <= imin(threads, most_ranges); ranges++) {
        const int64_t bands = imin(count_blocks(threads, ranges), most_bands);
        const double cells = (double)bands * ranges / threads; /* for each thread */
        double reads = (double)p->m / bands + (double)p->n / ranges;
        /* With too few cells some threads idle, and with too many a share lies in two of them. */
        reads *= cells < 1 ? 2 / cells / cells : cells > 1 ? 1 + cells / 2 : 1;
        /* What a thread writes outside its own rows will have to move to another core. */
        reads += (double)p->m * p->n / (p->k + 1) * (threads - bands) / threads / threads;
        if (ranges == 1 || reads < lowest) p->bands = bands, best = ranges, lowest = reads;
    }
    return best;
}

/* Chooses the thread count and the bands, and returns the number of ranges of columns. */
static int64_t divide_among_threads(matmul_plan *p, const pk_matmul_args *args) {
    p->threads = 1, p->bands = 1, p->band_rows = p->m;
    if (args->threads == 1) return 1;
    /* Bands of rows each need all of b. For a small product, moving b and the results between cores
     * that share no cache takes longer than the arithmetic. */
    const double cycles = count_cycles(p, args);
    if (p->m > 2 * MR && cycles < MIN_SHARED_CYCLES) return 1;
    p->threads = pk_threads_for(args->threads, cycles);
    if (p->threads <= p->batches) return 1;
    const int64_t ranges = choose_grid(p, count_blocks(p->threads, p->batches));
    p->band_rows = even_block_size(
        p->m, p->bands, p->a.row_stride == 1 && p->m >= 4 * LINE_REALS * p->bands ? LINE_REALS : 2);
    p->bands = count_blocks(p->m, p->band_rows);
    return ranges;
}

/* The micro-kernel reads b nearly as fast in place, unless its rows fall in a few cache sets. So a
 * copy has to serve many rows, and gains nothing if the rows are aligned and close together. */
static bool is_worth_packing_b(const matmul_plan *p) {
    const int64_t stride = llabs(p->b.row_stride);
    if (p->m <= 2 * MR || is_compact(p->k, stride)) return false;
    if (stride % PAGE_ELEMENTS == 0) return true;
    return p->band_rows > 256 && (stride % LINE_REALS || stride > PAGE_ELEMENTS / 4);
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
    /* A panel of a transposed `a` takes a few bytes from each of kc cache lines. A stride of
     * several pages puts those in too few sets of L2. */
    const bool collides =
        p->a.col_stride % (2 * PAGE_ELEMENTS) == 0 && !is_compact(p->k, p->a.col_stride);
    p->pack_a = p->a.row_stride == 1 && p->m > 2 * MR && (is_narrow(p->a) || collides);
}

/* Chooses kc and nc, so that a block of b stays in L2 while the rows of a band pass it. */
static void block_b(matmul_plan *p, int64_t ranges) {
    int64_t max_kc = p->k, max_nc = 4096;
    const bool reused = p->b_access == B_PACKED || (p->b_access == B_IN_PLACE && p->m > 2 * MR);
    int64_t elements = B_BLOCK_ELEMENTS;
    if (p->b_access == B_PACKED && p->threads > 1)
        elements = imin(elements, imax(ALL_PACKED_ELEMENTS / p->threads, MIN_KC * NR));
    if (reused) {
        /* A larger kc means a smaller nc, and fewer passes over the sums. But it would spread a
         * panel of a transposed `a` over too many cache lines, and fetch b in short runs. */
        const bool strided_a = p->a.row_stride == 1 && !is_compact(p->k, p->a.col_stride);
        max_kc =
            strided_a || (p->b.col_stride == 1 && p->band_rows <= 64) || p->b_access == B_IN_PLACE
                ? 256
                : MAX_KC;
        max_kc = imin(max_kc, elements / NR);
    }
    p->kc = even_block_size(p->k, count_blocks(p->k, max_kc), LINE_REALS);
    p->passes = count_blocks(p->k, p->kc);
    /* Few rows read a large b a few of its rows at a time, which a hardware prefetcher follows. */
    const bool streams = p->b_access == B_IN_PLACE && !reused && !is_compact(p->k, p->b.row_stride);
    p->k_step = streams ? 8 : p->kc;

    if (reused && p->n * p->kc > elements / 2)
        max_nc = imin(512, imax(elements / p->kc / NR, 1) * NR);
    const int64_t unit = p->n > (ranges - 1) * NR ? NR : 2 * LANES;
    const int64_t n_blocks = count_blocks(p->n, max_nc);
    p->nc = even_block_size(p->n, ranges > 1 ? round_up(n_blocks, ranges) : n_blocks, unit);
    p->n_blocks = count_blocks(p->n, p->nc);
}

/* Sharing costs a join. It pays once several bands would each pack the same large blocks. */
static bool should_share_b(const matmul_plan *p) {
    if (p->b_access != B_PACKED || p->bands < 4 || p->batches > 1) return false;
    if (p->n_blocks > 1 && p->nc % NR) return false;
    return p->k * p->nc >= 2 * L1_ELEMENTS && p->k * round_up(p->n, NR) <= ALL_PACKED_ELEMENTS;
}

/* Chooses mc, and cuts the bands further where their blocks would need too much scratch. */
static void block_rows(matmul_plan *p, bool narrow_result) {
    if (p->passes > 1) {
        const int64_t in_tiles = imax(WAVE_ELEMENTS / p->threads / padded_length(p->nc), 16 * MR);
        const int64_t cuts = count_blocks(p->band_rows, narrow_result ? in_tiles : WAVE_BLOCKS);
        p->band_rows = even_block_size(p->band_rows, cuts, 2 * MR);
        p->bands = count_blocks(p->m, p->band_rows);
    }
    /* A block of a transposed `a` is a whole number of cache lines wide. */
    p->mc = p->a.row_stride == 1 && p->band_rows > 2 * MR && !is_compact(p->k, p->a.col_stride)
                ? 8 * MR
                : 2 * MR;
    const int64_t area = p->nc * (p->kc + 4);
    while (p->mc < p->band_rows && p->mc * area < TASK_CYCLES * 2 * LANES) p->mc *= 2;
    /* The last block takes up to MR - 1 extra rows, which would be too few for a task. */
    p->m_blocks = count_blocks(p->band_rows - (MR - 1), p->mc);
}

/* The gradient of a narrow layer's weight is a small result with a long k, and the kernels that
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

static void plan_scratch(matmul_plan *p, bool narrow_result) {
    const int64_t rows = imin(p->mc + MR - 1, p->band_rows);
    p->packed_b_size =
        p->b_access == B_PACKED ? round_up(round_up(p->nc, NR) * p->kc, LINE_REALS) : 0;
    p->thread_scratch_size = p->packed_b_size;
    if (p->pack_a)
        p->thread_scratch_size += count_blocks(rows, MR) * packed_a_panel_size(p->kc);
    else if (is_narrow(p->a))
        p->thread_scratch_size += rows * padded_length(p->kc);
    if (p->thread_scratch_size) p->thread_scratch_size += LINE_REALS;

    p->tile_stride = padded_length(p->nc);
    p->tile_size = narrow_result ? rows * p->tile_stride : 0;
    p->strips_per_wave = p->strips = p->batches * p->bands * p->n_blocks;
    if (p->passes > 1) {
        const int64_t blocks = narrow_result ? WAVE_ELEMENTS / p->tile_size : WAVE_BLOCKS;
        const int64_t each = imax(blocks / p->m_blocks / p->threads, 1);
        p->strips_per_wave = imin(p->strips, each * p->threads);
    }
    p->tiles = !narrow_result ? 0 : p->passes > 1 ? p->strips_per_wave * p->m_blocks : p->threads;
}

bool PK_SYMBOL(plan_matmul)(matmul_plan *p, const pk_matmul_args *args) {
    read_shapes(p, args);
    if (!p->batches || !p->m || !p->n) return false;
    const bool narrow_result = is_narrow(last_axes(pk_at(args->outs, 0)));
    const bool any_narrow = narrow_result || is_narrow(p->a) || is_narrow(p->b);
    p->pipelined = !any_narrow && try_pipeline(p, args->threads);
    if (!p->pipelined) {
        const int64_t ranges = divide_among_threads(p, args);
        choose_packing(p);
        block_b(p, ranges);
        if (should_share_b(p)) p->b_access = B_SHARED;
        block_rows(p, narrow_result);
        p->prefetch = (double)(p->m + p->n) * p->k + (double)p->m * p->n > 2 * B_BLOCK_ELEMENTS;
    }
    plan_scratch(p, narrow_result);
    return true;
}
