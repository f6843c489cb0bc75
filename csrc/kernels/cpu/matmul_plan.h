/* How a product is cut into passes and tasks. No choice made here can change a bit of the result.
 */
#ifndef PK_MATMUL_PLAN_H
#define PK_MATMUL_PLAN_H

#include "matmul.h"
#include "pool.h"

typedef enum {
    B_PACKED,
    B_IN_PLACE, /* it is small, or used by few rows */
    B_THIN      /* transposed, and used by few rows */
} b_route;

/* A pass adds `pass_depth` terms to every sum. Its tasks are numbered by batch, then band of rows,
 * then column block, then chunk of rows within the band. A thread's share is thus one rectangle,
 * and its neighbouring tasks use the same block of b. */
typedef struct {
    int64_t batches, m, n, k;
    matrix a, b;
    bool flipped; /* this is the transposed product, b.T @ a.T */
    bool pack_a, prefetch;
    b_route route;
    int threads;
    int64_t pass_depth, run_depth; /* a task goes through its pass in runs */
    int64_t bands, band_rows, blocks, block_cols, chunks, chunk_rows;
    int64_t blocks_each;         /* in one thread's share */
    int64_t b_room, worker_room; /* elements of scratch: for packed b, and in all */
} matmul_plan;

/* Where one task's part of the product is. */
typedef struct {
    int64_t batch, block, chunk;
    int64_t row, col, rows, cols; /* the last band may be short, and leave a task no rows */
    int64_t rows_left;            /* in the band, from `row` on */
} place;

enum {
    BLOCK_ELEMENTS = (256 << 10) / sizeof(real), /* of packed b: half of a small L2 */
    L1_ELEMENTS = (32 << 10) / sizeof(real),
    DEEPEST = VEC_BYTES == 64 ? 512 : 1024, /* a block is still two panels wide */
    TASK_CYCLES = 16000
};

static inline int64_t parts(int64_t total, int64_t each) {
    return total <= each ? 1 : (total + each - 1) / each;
}

static inline int64_t round_up(int64_t n, int64_t unit) {
    return (n + unit - 1) / unit * unit;
}

/* The size, in whole units, that cuts `total` into `count` nearly equal parts. */
static inline int64_t part_size(int64_t total, int64_t count, int64_t unit) {
    return count == 1 ? total : round_up(parts(total, count), unit);
}

static inline int64_t magnitude(int64_t stride) {
    return stride < 0 ? -stride : stride;
}

/* The last two axes. One that is missing or of length 1 has stride 0, and so broadcasts. */
static inline matrix last_axes(const pk_tensor *t) {
    int r = t->rank;
    return (matrix){t->data, r > 1 && t->shape[r - 2] > 1 ? t->strides[r - 2] : 0,
                    r > 0 && t->shape[r - 1] > 1 ? t->strides[r - 1] : 0};
}

static inline void read_shapes(matmul_plan *p, const pk_call *call) {
    const pk_tensor *out = &call->out[0], *a = &call->in[0];
    p->batches = 1;
    for (int d = 0; d < out->rank - 2; d++) p->batches *= out->shape[d];
    p->m = out->shape[out->rank - 2];
    p->n = out->shape[out->rank - 1];
    p->k = a->shape[a->rank - 1];
    p->a = last_axes(a);
    p->b = last_axes(&call->in[1]);
    /* One column would fill one lane of each vector. As a row it fills them all. */
    p->flipped = p->n == 1 && last_axes(out).row == 1;
    if (p->flipped) {
        matrix left = transposed(p->b);
        p->b = transposed(p->a), p->a = left;
        p->n = p->m, p->m = 1;
    }
    if (p->n == 1) p->b.col = 1;
}

/* Whether k short reads, this many elements apart, stay in the nearest caches without packing. */
static inline bool is_compact(int64_t k, int64_t stride) {
    int64_t span = k * magnitude(stride);
    return span <= L1_ELEMENTS / 2 || (magnitude(stride) <= 4 * LINE && span <= 2 * L1_ELEMENTS);
}

static inline void choose_routes(matmul_plan *p) {
    bool small_b = is_compact(p->k, p->b.row);
    if (p->k == 0 || (p->b.col == 1 && (small_b || p->m <= 2 * STRIP)))
        p->route = B_IN_PLACE;
    else
        p->route = p->b.row == 1 && p->m <= THIN ? B_THIN : B_PACKED;
    /* Rows of `a` that lie along k are read where they are. Across k, a strip takes a few bytes
     * from each of many cache lines, which a power-of-two stride crowds into a few sets. */
    bool repays = p->n > 8 * LANES && p->k * magnitude(p->a.col) > L1_ELEMENTS / 2;
    p->pack_a = p->a.row == 1 && p->m > 2 * STRIP && (repays || !is_compact(p->k, p->a.col));

    /* A deep block of b is narrow. That is best while `a` is read in place, unless so few rows use
     * b that fetching it sets the time, and it would be fetched in short pieces. */
    int64_t deepest = p->route == B_PACKED ? DEEPEST : p->k;
    if (p->pack_a || (p->route == B_PACKED && p->b.col == 1 && p->m <= 64)) deepest = 256;
    p->run_depth = p->pass_depth = part_size(p->k, parts(p->k, deepest), LINE);
    /* A large b in place is read along a few rows at a time, which the hardware can prefetch. */
    if (p->route == B_IN_PLACE && !small_b) p->run_depth = 8;
}

/* Lays the threads out as bands by columns so that each reads least. Ties go to bands, as the
 * kernels before and after this one divide their work by rows. */
static inline int count_bands(const matmul_plan *p, int threads) {
    int best = 1;
    double lowest = 0;
    for (int bands = 1; bands <= threads && (bands == 1 || p->m >= bands * 2 * STRIP); bands++) {
        if (threads % bands) continue;
        double reads = (double)p->m / bands + (double)p->n * bands / threads;
        /* What a thread writes outside its own rows will have to move to another core. */
        reads += (double)p->m * p->n / (p->k + 1) * (threads - bands) / threads / threads;
        if (bands == 1 || reads <= lowest) best = bands, lowest = reads;
    }
    return best;
}

static inline void divide(matmul_plan *p, int most_threads) {
    /* Two vector FMAs a cycle; and fetching an element of b takes about as long as THIN uses. */
    double row_cycles = (double)p->n * (p->pass_depth + 4) / (2 * LANES);
    p->threads = pk_threads_for(most_threads, row_cycles * (p->m + THIN) * p->batches);
    int sharing = (int)parts(p->threads, p->batches); /* threads to a matrix */
    p->bands = sharing > 1 ? count_bands(p, sharing) : 1;
    p->band_rows = part_size(p->m, p->bands, p->pack_a ? LINE : 2);

    int64_t widest = 4096;
    if (p->route == B_PACKED) widest = least(512, BLOCK_ELEMENTS / p->pass_depth / PANEL * PANEL);
    int64_t blocks = parts(p->n, widest);
    if (sharing > 1) blocks = round_up(blocks, sharing / p->bands);
    p->block_cols = part_size(p->n, blocks, PANEL);
    p->blocks = parts(p->n, p->block_cols);
    p->blocks_each = parts(p->blocks, sharing / p->bands);
    p->prefetch = (p->m + p->n) * p->k + p->m * p->n > 2 * BLOCK_ELEMENTS;

    /* Chunks of a packed `a` are whole cache lines wide. */
    p->chunk_rows = p->pack_a ? 48 : 2 * STRIP;
    int64_t area = p->block_cols * (p->pass_depth + 4);
    while (p->chunk_rows < p->band_rows && p->chunk_rows * area < TASK_CYCLES * 2 * LANES)
        p->chunk_rows *= 2;
    /* The last chunk takes up to a strip more, sooner than leave a sliver. */
    p->chunks = parts(p->band_rows - (STRIP - 1), p->chunk_rows);
}

/* Returns false if the product is empty. */
static inline bool make_plan(matmul_plan *p, const pk_call *call) {
    read_shapes(p, call);
    if (!p->batches || !p->m || !p->n) return false;
    choose_routes(p);
    divide(p, call->threads);
    p->b_room =
        p->route == B_PACKED ? round_up(round_up(p->block_cols, PANEL) * p->pass_depth, LINE) : 0;
    p->worker_room = p->b_room;
    if (p->pack_a) {
        int64_t rows = least(p->chunk_rows + STRIP - 1, p->band_rows);
        p->worker_room += parts(rows, STRIP) * packed_strip_size(p->pass_depth);
    }
    if (p->worker_room) p->worker_room += LINE; /* to note which block of b is packed */
    return true;
}

/* Takes the lowest digit, in base `count`, off a task's number. */
static inline int64_t next_digit(int64_t *task, int64_t count) {
    if (count == 1) return 0;
    int64_t digit = *task % count;
    *task /= count;
    return digit;
}

static inline place place_of(const matmul_plan *p, int64_t task) {
    place at;
    at.chunk = next_digit(&task, p->chunks);
    at.block = next_digit(&task, p->blocks);
    const int64_t band_start = next_digit(&task, p->bands) * p->band_rows;
    at.batch = task;
    at.row = band_start + at.chunk * p->chunk_rows;
    at.col = at.block * p->block_cols;
    at.rows_left = least(band_start + p->band_rows, p->m) - at.row;
    at.rows = at.chunk == p->chunks - 1 ? at.rows_left : least(p->chunk_rows, at.rows_left);
    at.cols = least(p->block_cols, p->n - at.col);
    return at;
}

#endif
