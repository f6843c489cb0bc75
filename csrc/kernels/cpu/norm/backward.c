/* The backward pass of layer norm and RMS norm. */
#include "norm.h"
#include "cpu/runs.h"

static bool has_parameter_grads(const pk_norm_grad_args *args) {
    return args->dweight->data || args->dbias->data;
}

static double grad_cycles(int64_t n) {
    return 40 + 1.5 * n;
}

/* A part is the rows whose sums for the parameters' gradients lie together in scratch, and so
 * belong to one task. It is a block, or a group where blocks would leave threads idle. */
static int rows_in_part(const pk_norm_grad_args *args) {
    const int64_t rows = args->x->shape[0];
    const int threads = pk_threads_for(args->threads, rows * grad_cycles(args->x->shape[1]));
    return ceil_div(rows, BLOCK_ROWS) <= threads / 2 ? GROUP_ROWS : BLOCK_ROWS;
}

/* A batch of rows in the backward pass. Each operand begins at its first. */
typedef struct {
    pk_floats g, x, weight, dx, addend;
    const real *stats;
    int64_t n;
    int rows;
} row_batch;

/* Sums over the group of rows from `first` on: of g * normalised x into `sums`, and of g into the
 * next n. */
PK_INLINE void sum_group(real *restrict sums, bool adds, const row_batch *it, int first) {
    const int64_t n = it->n;
    real means[GROUP_ROWS], rstds[GROUP_ROWS];
    UNROLLED for (int r = 0; r < GROUP_ROWS; r++) {
        const real *stats = it->stats + 2 * imin(first + r, it->rows - 1);
        means[r] = stats[0], rstds[r] = stats[1];
    }
    EACH_VEC(n, {
        vec dweight = {0}, dbias = {0};
        UNROLLED for (int r = 0; r < GROUP_ROWS; r++) {
            if (first + r >= it->rows) break;
            const vec grad = vec_get(it->g, (first + r) * n + at, lanes);
            const vec centered = vec_get(it->x, (first + r) * n + at, lanes) - means[r];
            dweight = vec_fma(grad, centered * rstds[r], dweight);
            dbias += grad;
        }
        if (adds)
            dweight += vec_load_n(sums + at, lanes), dbias += vec_load_n(sums + n + at, lanes);
        vec_store_n(sums + at, dweight, lanes);
        vec_store_n(sums + n + at, dbias, lanes);
    });
}

PK_INLINE vec weighted_at(const row_batch *it, int64_t row, int64_t at, int lanes) {
    vec grad = vec_get(it->g, row + at, lanes);
    return it->weight.data ? grad * vec_get(it->weight, at, lanes) : grad;
}

/* Each row's sum of u = g * weight, and of u * (x - mean). */
PK_INLINE void sum_gradients(batch_sums *sums, batch_sums *dots, const row_batch *it) {
    const int64_t n = it->n;
    clear_sums(sums, it->rows), clear_sums(dots, it->rows);
    for (int64_t start = 0; start < n; start += PK_NORM_CHUNK) {
        for (int r = 0; r < it->rows; r += SIDE_BY_SIDE) {
            short_sum sum[SIDE_BY_SIDE] = {0}, dot[SIDE_BY_SIDE] = {0};
            EACH_TERM_VEC(
                imin(PK_NORM_CHUNK, n - start), EACH_SUM(k) {
                    const int64_t own = imin(r + k, it->rows - 1);
                    const vec u = weighted_at(it, own * n, start + at, lanes);
                    const vec x = vec_get(it->x, own * n + start + at, lanes);
                    short_add(sum + k, u);
                    short_add_product(dot + k, u, x - it->stats[2 * own]);
                });
            EACH_SUM(k) sums->chunk[r + k] = short_folded(sum[k]);
            EACH_SUM(k) dots->chunk[r + k] = short_folded(dot[k]);
        }
        add_chunk(sums, it->rows), add_chunk(dots, it->rows);
    }
}

static OUT_OF_LINE void find_slopes(pk_norm_slopes *restrict slopes, const batch_sums *sums,
                                    const batch_sums *dots, const real *stats, int rows, int64_t n,
                                    bool center) {
    real rstds[BATCH_ROWS] = {0};
    for (int r = 0; r < rows; r++) rstds[r] = stats[2 * r + 1];
    ROWS_IN_LANES(rows,
                  slopes[r] = pk_layer_norm_slopes(sums->of[r], dots->of[r], n, rstds[r], center))
}

/* dx = (u - mean(u) - z * mean(u * z)) * rstd + addend, where z is the normalised x. dx may be the
 * same memory as g or the addend. */
PK_INLINE void input_grad(const row_batch *it, const pk_norm_slopes *slopes) {
    for (int64_t r = 0, row = 0; r < it->rows; r++, row += it->n) {
        const real shift = slopes[r].shift, slope = slopes[r].slope;
        const real mean = it->stats[2 * r], rstd = it->stats[2 * r + 1];
        EACH_VEC(it->n, {
            const vec z = (vec_get(it->x, row + at, lanes) - mean) * rstd;
            vec v = vec_fma(z, vec_splat(-slope), weighted_at(it, row, at, lanes) - shift) * rstd;
            if (it->addend.data)
                v = vec_as_stored(it->dx, v) + vec_get(it->addend, row + at, lanes);
            vec_set(it->dx, row + at, v, lanes);
        });
    }
}

/* The rows of an optional operand from element `first` on. */
PK_INLINE pk_floats rows_from(storage stored, const pk_tensor *t, int64_t first) {
    return t->data ? elements_of(stored, t, first) : operand(stored, t);
}

PK_INLINE void backward_as(storage stored, const pk_norm_grad_args *args, int64_t begin,
                           int64_t end) {
    const int64_t n = args->x->shape[1], batch = rows_in_batch(n, GROUP_ROWS);
    const int part_rows = rows_in_part(args);
    const bool prefetches = may_be_uncached(args->x, begin, end);
    for (int64_t first = begin; first < end; first += batch) {
        const row_batch it = {.g = elements_of(stored, args->g, first * n),
                              .x = elements_of(stored, args->x, first * n),
                              .weight = operand(stored, args->weight),
                              .dx = rows_from(stored, args->dx, first * n),
                              .addend = rows_from(stored, args->addend, first * n),
                              .stats = (const real *)args->stats->data + 2 * first,
                              .n = n,
                              .rows = (int)imin(batch, end - first)};
        const int64_t next = first + it.rows, next_end = imin(next + batch, end);
        if (prefetches) prefetch_rows(args->dx, first, next, true);
        if (prefetches) prefetch_rows(args->addend, first, next, false);
        for (int r = 0; has_parameter_grads(args) && r < it.rows; r += GROUP_ROWS) {
            real *sums = (real *)args->scratch + ((first + r) >> __builtin_ctz(part_rows)) * 2 * n;
            sum_group(sums, (first + r) & (part_rows - 1), &it, r);
        }
        if (!it.dx.data) continue;
        batch_sums sums, dots;
        pk_norm_slopes slopes[BATCH_ROWS];
        if (prefetches) prefetch_rows(args->g, next, next_end, false);
        sum_gradients(&sums, &dots, &it);
        find_slopes(slopes, &sums, &dots, it.stats, it.rows, n, args->center);
        if (prefetches) prefetch_rows(args->x, next, next_end, false);
        input_grad(&it, slopes);
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_norm_grad_args *args = context;
    const storage stored = STORAGE_OF(args->dx, args->g, args->x, args->weight, args->addend);
    WITH_STORAGE(stored, backward_as, args, begin, end);
}

/* Adds up the parts for some columns: those of a block in `real`, and the blocks in float64. */
static void add_parts(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    enum { COLUMNS_AT_ONCE = 256 };
    const pk_norm_grad_args *args = context;
    const int64_t n = args->x->shape[1], parts = ceil_div(args->x->shape[0], rows_in_part(args));
    const int in_block = BLOCK_ROWS / rows_in_part(args);
    for (int which = 0; which < 2; which++) {
        const pk_floats out = floats_of(which ? args->dbias : args->dweight);
        for (int64_t at = begin; out.data && at < end; at += COLUMNS_AT_ONCE) {
            const int64_t width = imin(COLUMNS_AT_ONCE, end - at);
            double totals[COLUMNS_AT_ONCE];
            memset(totals, 0, width * sizeof *totals);
            for (int64_t first = 0; first < parts; first += in_block) {
                real *block = (real *)args->scratch + (2 * first + which) * n + at;
                for (int64_t k = 1; k < imin(in_block, parts - first); k++)
                    add_floats(block, reals_at(block + 2 * k * n), width);
                for (int64_t i = 0; i < width; i++) totals[i] += block[i];
            }
            for (int64_t i = 0; i < width; i++) pk_set(out, at + i, (real)totals[i]);
        }
    }
}

static pk_status norm_grad(const pk_norm_grad_args *args) {
    const int64_t rows = args->x->shape[0], n = args->x->shape[1];
    const int grain = has_parameter_grads(args) ? rows_in_part(args) : 1;
    if (n == 0) return PK_OK;
    for_ranges(args->threads, rows, grain, grad_cycles(n), backward_rows, args);
    if (has_parameter_grads(args))
        for_ranges(args->threads, n, LINE_REALS, 3.0 * rows / grain, add_parts, args);
    return PK_OK;
}

static size_t norm_grad_scratch(const pk_norm_grad_args *args) {
    const int64_t *shape = args->x->shape;
    return has_parameter_grads(args)
               ? ceil_div(shape[0], rows_in_part(args)) * 2 * shape[1] * sizeof(real)
               : 0;
}

PK_KERNEL_WITH_SCRATCH(norm_grad, norm_grad, norm_grad_scratch)
