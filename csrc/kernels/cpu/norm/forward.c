/* Layer norm, and RMS norm where the mean is taken as zero. */
#include "norm.h"

/* For `count` rows from number r on, the folded sums of one chunk: of the values or, with
 * `squares`, of their squared deviations from `means`. Rows past the last repeat it. */
PK_INLINE void sum_chunk(vec_f64 *folded, int count, pk_floats x, int r, int rows, int64_t n,
                         int64_t start, bool squares, const real *means) {
    short_sum partial[SIDE_BY_SIDE] = {0};
    EACH_TERM_VEC(
        imin(PK_NORM_CHUNK, n - start), UNROLLED for (int k = 0; k < count; k++) {
            vec v = vec_get(x, imin(r + k, rows - 1) * n + start + at, lanes);
            if (squares) v = vec_fill_tail(v - means[r + k], lanes, 0);
            squares ? short_add_product(partial + k, v, v) : short_add(partial + k, v);
        });
    UNROLLED for (int k = 0; k < count; k++) folded[r + k] = short_folded(partial[k]);
}

PK_INLINE void sum_rows_as(int dtype, batch_sums *sums, pk_floats x, int rows, int64_t n,
                           bool squares, const real *means) {
    x.dtype = dtype; /* a constant */
    clear_sums(sums, rows);
    for (int64_t start = 0; start < n; start += PK_NORM_CHUNK) {
        for (int r = 0; r < rows; r += SIDE_BY_SIDE)
            sum_chunk(sums->chunk, SIDE_BY_SIDE, x, r, rows, n, start, squares, means);
        add_chunk(sums, rows);
    }
}

PK_INLINE double sum_row(pk_floats x, int64_t n, bool squares, real mean) {
    double total = 0;
    for (int64_t start = 0; start < n; start += PK_NORM_CHUNK) {
        vec_f64 folded;
        sum_chunk(&folded, 1, x, 0, 1, n, start, squares, &mean);
        total += folded_total(folded);
    }
    return total;
}

/* Too few rows to fill the lanes, as when sampling a token, get their statistics one by one. */
PK_INLINE void stats_by_row(int dtype, real *means, real *rstds, pk_floats x, int rows,
                            const pk_norm_args *args) {
    const int64_t n = args->x->shape[1];
    x.dtype = dtype; /* a constant */
    for (int r = 0; r < rows; r++)
        means[r] =
            args->center ? pk_norm_mean(sum_row(pk_floats_from(x, r * n), n, false, 0), n) : 0;
    for (int r = 0; r < rows; r++)
        rstds[r] = pk_norm_rstd(sum_row(pk_floats_from(x, r * n), n, true, means[r]), n, args->eps);
}

PK_INLINE void sum_rows(batch_sums *sums, pk_floats x, int rows, int64_t n, bool squares,
                        const real *means) {
    pk_is_narrow(x) ? sum_rows_as(PK_BF16, sums, x, rows, n, squares, means)
                    : sum_rows_as(PK_REAL, sums, x, rows, n, squares, means);
}

PK_INLINE void normalise_as(storage stored, const pk_norm_args *args, int64_t first, int rows,
                            const real *means, const real *rstds) {
    const pk_floats weight = operand(stored, args->weight), bias = operand(stored, args->bias);
    const int64_t n = args->x->shape[1];
    pk_floats x = elements_of(stored, args->x, first * n),
              y = elements_of(stored, args->y, first * n);
    real *stats = (real *)args->stats->data + 2 * first;
    for (int r = 0; r < rows; r++, x = pk_floats_from(x, n), y = pk_floats_from(y, n)) {
        const real mean = stats[2 * r] = means[r], rstd = stats[2 * r + 1] = rstds[r];
        EACH_VEC(n, {
            vec v = (vec_get(x, at, lanes) - mean) * rstd;
            if (weight.data) v *= vec_get(weight, at, lanes);
            if (bias.data) v += vec_get(bias, at, lanes);
            vec_set(y, at, v, lanes);
        });
    }
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_norm_args *args = context;
    const storage stored = STORAGE_OF(args->y, args->x, args->weight, args->bias);
    const bool prefetches = may_be_uncached(args->x, begin, end);
    /* Larger batches fill more lanes, but would need too long a burst of prefetches. */
    const int64_t n = args->x->shape[1], batch = rows_in_batch(prefetches ? n : n / 2, GROUP_ROWS);
    const double eps = args->eps;
    real means[BATCH_ROWS] = {0}, rstds[BATCH_ROWS];
    batch_sums sums;
    for (int64_t first = begin; first < end; first += batch) {
        const int rows = (int)imin(batch, end - first);
        const pk_floats x = pk_floats_from(floats_of(args->x), first * n);
        const int64_t next = first + rows, next_end = imin(next + batch, end);
        if (prefetches && first == begin) prefetch_rows(args->x, first, next, false);
        if (prefetches) prefetch_rows(args->y, first, next, true);
        if (rows < GROUP_ROWS) {
            if (prefetches) prefetch_rows(args->x, next, next_end, false);
            pk_is_narrow(x) ? stats_by_row(PK_BF16, means, rstds, x, rows, args)
                            : stats_by_row(PK_REAL, means, rstds, x, rows, args);
        } else {
            if (args->center) {
                sum_rows(&sums, x, rows, n, false, NULL);
                ROWS_IN_LANES(rows, means[r] = pk_norm_mean(sums.of[r], n))
            }
            if (prefetches) prefetch_rows(args->x, next, next_end, false);
            sum_rows(&sums, x, rows, n, true, means);
            ROWS_IN_LANES(rows, rstds[r] = pk_norm_rstd(sums.of[r], n, eps))
        }
        WITH_STORAGE(stored, normalise_as, args, first, rows, means, rstds);
    }
}

static pk_status norm(const pk_norm_args *args) {
    const int64_t *shape = args->x->shape;
    for_ranges(args->threads, shape[0], 1, 40 + 1.0 * shape[1], forward_rows, args);
    return PK_OK;
}

PK_KERNEL(norm, norm)
