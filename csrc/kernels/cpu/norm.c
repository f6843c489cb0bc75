/* Layer norm, and RMS norm where the mean is taken as zero. */
#include "rows.h"

/* Each run of this many rows has its own partial sums of dweight and dbias, which are then added in
 * order. The thread count therefore changes no bit. */
enum { ROWS_PER_PARTIAL = 32 };

/* Rows are summed in groups, so that the latencies of their additions overlap. A short group
 * repeats its last row. */
enum { GROUP_ROWS = 4 };
#define EACH_ROW(r) UNROLLED for (int r = 0; r < GROUP_ROWS; r++)

/* Sums run in `real` over spans of this many values, and in float64 from span to span. */
enum { SPAN_LENGTH = 32 * LANES };

static void group_offsets(int64_t *offsets, int64_t rows, int64_t n) {
    EACH_ROW(r) offsets[r] = imin(r, rows - 1) * n;
}

VEC_INLINE double span_total(vec v) {
    /* The compiler can drop an addition to -0, but not one to +0. */
    row_sum sum = {-(vec_f64){0}, -(vec_f64){0}};
    row_add(&sum, v, LANES);
    return row_total(sum);
}

/* The mean of each row's values or, given their centers, of their squared deviations. */
VEC_INLINE void group_means(double *means, const element *x, const int64_t *offsets,
                            const real *centers, int64_t n) {
    EACH_ROW(r) means[r] = 0;
    for (int64_t start = 0; start < n; start += SPAN_LENGTH, x += SPAN_LENGTH) {
        vec sums[GROUP_ROWS] = {{0}};
        EACH_VEC(
            imin(SPAN_LENGTH, n - start), EACH_ROW(r) {
                vec v = vec_load_elements(x + offsets[r] + at, lanes);
                if (centers) v = vec_fill_tail(v - centers[r], lanes, 0);
                sums[r] = centers ? vec_fma(v, v, sums[r]) : sums[r] + v;
            });
        EACH_ROW(r) means[r] += span_total(sums[r]);
    }
    EACH_ROW(r) means[r] /= n;
}

static void group_stats(real *stats, const element *x, int64_t rows, int64_t n, double eps,
                        bool center) {
    int64_t offsets[GROUP_ROWS];
    group_offsets(offsets, rows, n);
    double means[GROUP_ROWS] = {0}, variances[GROUP_ROWS];
    real centers[GROUP_ROWS], rstds[GROUP_ROWS];
    if (center) group_means(means, x, offsets, NULL, n);
    EACH_ROW(r) centers[r] = means[r];
    group_means(variances, x, offsets, centers, n);
    EACH_ROW(r) rstds[r] = 1 / pk_sqrt(variances[r] + eps);
    for (int r = 0; r < rows; r++) stats[2 * r] = centers[r], stats[2 * r + 1] = rstds[r];
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_norm_args *args = context;
    const element *x = args->x->data, *weight = args->weight->data, *bias = args->bias->data;
    element *y = args->y->data;
    real *stats = args->stats->data;
    const int64_t n = args->x->shape[1], at_once = n > 256 ? GROUP_ROWS : 4 * GROUP_ROWS;
    for (int64_t first = begin; first < end; first += at_once) {
        int64_t last = imin(first + at_once, end);
        for (int64_t row = first; row < last; row += GROUP_ROWS)
            group_stats(stats + 2 * row, x + row * n, imin(GROUP_ROWS, last - row), n, args->eps,
                        args->center);
        for (int64_t row = first; row < last; row++) {
            real mean = stats[2 * row], rstd = stats[2 * row + 1];
            EACH_VEC(n, {
                vec v = (vec_load_elements(x + row * n + at, lanes) - mean) * rstd;
                if (weight) v *= vec_load_elements(weight + at, lanes);
                if (bias) v += vec_load_elements(bias + at, lanes);
                vec_store_elements(y + row * n + at, v, lanes);
            });
        }
    }
}

static pk_status norm(const pk_norm_args *args) {
    const int64_t *shape = args->x->shape;
    for_ranges(args->threads, shape[0], 1, 40 + 1.0 * shape[1], forward_rows, args);
    return PK_OK;
}

static bool has_parameter_grads(const pk_norm_grad_args *args) {
    return args->dweight->data || args->dbias->data;
}

/* The inputs of the backward pass for one group of rows. */
typedef struct {
    const element *g, *x, *weight;
    int64_t rows, n, offsets[GROUP_ROWS];
    real means[GROUP_ROWS], rstds[GROUP_ROWS];
} row_group;

VEC_INLINE vec normalized_at(const row_group *it, int r, int64_t at, int lanes) {
    return (vec_load_elements(it->x + it->offsets[r] + at, lanes) - it->means[r]) * it->rstds[r];
}

/* Adds the sums over the rows of g * normalised x to `sums`, and those of g to the next n. */
VEC_INLINE void add_parameter_grads(real *restrict sums, const row_group *it) {
    EACH_VEC(it->n, {
        vec dweight = {0}, dbias = {0};
        EACH_ROW(r) {
            if (r >= it->rows) break;
            vec grad = vec_load_elements(it->g + it->offsets[r] + at, lanes);
            dweight = vec_fma(grad, normalized_at(it, r, at, lanes), dweight);
            dbias += grad;
        }
        vec_store_n(sums + at, dweight + vec_load_n(sums + at, lanes), lanes);
        vec_store_n(sums + it->n + at, dbias + vec_load_n(sums + it->n + at, lanes), lanes);
    });
}

VEC_INLINE vec weighted_at(const row_group *it, int r, int64_t at, int lanes) {
    vec grad = vec_load_elements(it->g + it->offsets[r] + at, lanes);
    return it->weight ? grad * vec_load_elements(it->weight + at, lanes) : grad;
}

/* dx = (u - mean(u) - z * mean(u * z)) * rstd + addend, where u = g * weight and z is the
 * normalised x. dx may be the same memory as g or the addend. */
VEC_INLINE void input_grad(element *dx, const element *addend, const row_group *it, bool center) {
    const int64_t n = it->n;
    double shifts[GROUP_ROWS] = {0}, slopes[GROUP_ROWS] = {0};
    for (int64_t start = 0; start < n; start += SPAN_LENGTH) {
        vec sums[GROUP_ROWS] = {{0}}, dots[GROUP_ROWS] = {{0}};
        EACH_VEC(
            imin(SPAN_LENGTH, n - start), EACH_ROW(r) {
                vec u = weighted_at(it, r, start + at, lanes);
                vec centered =
                    vec_load_elements(it->x + it->offsets[r] + start + at, lanes) - it->means[r];
                sums[r] += u;
                dots[r] = vec_fma(u, centered, dots[r]);
            });
        EACH_ROW(r) shifts[r] += span_total(sums[r]), slopes[r] += span_total(dots[r]);
    }
    const double share = 1.0 / n;
    for (int r = 0; r < it->rows; r++) {
        real shift = center ? shifts[r] * share : 0, slope = slopes[r] * share * it->rstds[r];
        EACH_VEC(n, {
            vec u = weighted_at(it, r, at, lanes) - shift;
            vec v = vec_fma(normalized_at(it, r, at, lanes), vec_splat(-slope), u);
            v *= it->rstds[r];
            if (addend) v += vec_load_elements(addend + r * n + at, lanes);
            vec_store_elements(dx + r * n + at, v, lanes);
        });
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_norm_grad_args *args = context;
    const int64_t n = args->x->shape[1];
    const element *g = args->g->data, *x = args->x->data;
    const real *stats = args->stats->data;
    const element *addend = args->addend->data;
    element *dx = args->dx->data;
    for (int64_t row = begin; row < end; row += GROUP_ROWS) {
        row_group it = {g + row * n, x + row * n, args->weight->data, imin(GROUP_ROWS, end - row),
                        .n = n};
        group_offsets(it.offsets, it.rows, n);
        EACH_ROW(r) {
            const real *own = stats + 2 * (row + imin(r, it.rows - 1));
            it.means[r] = own[0], it.rstds[r] = own[1];
        }
        if (has_parameter_grads(args)) {
            real *sums = (real *)args->scratch + row / ROWS_PER_PARTIAL * 2 * n;
            if (row % ROWS_PER_PARTIAL == 0) memset(sums, 0, 2 * n * sizeof(real));
            add_parameter_grads(sums, &it);
        }
        if (dx) input_grad(dx + row * n, addend ? addend + row * n : NULL, &it, args->center);
    }
}

static void add_partials(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    enum { COLUMNS_AT_ONCE = 128 };
    const pk_norm_grad_args *args = context;
    const int64_t n = args->x->shape[1], partials = ceil_div(args->x->shape[0], ROWS_PER_PARTIAL);
    for (int which = 0; which < 2; which++) {
        element *out = (which ? args->dbias : args->dweight)->data;
        for (int64_t at = begin; out && at < end; at += COLUMNS_AT_ONCE) {
            int64_t width = imin(COLUMNS_AT_ONCE, end - at);
            double totals[COLUMNS_AT_ONCE] = {0};
            for (int64_t partial = 0; partial < partials; partial++) {
                const real *sums = (const real *)args->scratch + (2 * partial + which) * n + at;
                for (int64_t i = 0; i < width; i++) totals[i] += sums[i];
            }
            for (int64_t i = 0; i < width; i++) pk_store(out + at + i, totals[i]);
        }
    }
}

static pk_status norm_grad(const pk_norm_grad_args *args) {
    int64_t rows = args->x->shape[0], n = args->x->shape[1];
    if (n == 0) return PK_OK;
    for_ranges(args->threads, rows, has_parameter_grads(args) ? ROWS_PER_PARTIAL : 1, 40 + 1.5 * n,
               backward_rows, args);
    if (has_parameter_grads(args))
        for_ranges(args->threads, n, 16, 1.0 * rows / ROWS_PER_PARTIAL, add_partials, args);
    return PK_OK;
}

static size_t norm_grad_scratch(const pk_norm_grad_args *args) {
    const int64_t *shape = args->x->shape;
    return has_parameter_grads(args)
               ? ceil_div(shape[0], ROWS_PER_PARTIAL) * 2 * shape[1] * sizeof(real)
               : 0;
}

PK_KERNEL(norm, norm)
PK_KERNEL_WITH_SCRATCH(norm_grad, norm_grad, norm_grad_scratch)
