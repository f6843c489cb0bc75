/* Layer norm, and RMS norm where the mean is taken as zero. */
#include "row_sums.h"
#include "storage.h"

/* Rows go through each step in groups. A short group repeats its last row. */
enum { GROUP_ROWS = PK_NORM_GROUP_ROWS };
#define EACH_ROW(r) UNROLLED for (int r = 0; r < GROUP_ROWS; r++)

/* This many rows of a group are summed side by side, so that four chains of additions overlap. */
enum { SIDE_BY_SIDE = (GROUP_ROWS + VECS_IN_SUM - 1) / VECS_IN_SUM };
#define EACH_SUM(k) UNROLLED for (int k = 0; k < SIDE_BY_SIDE; k++)

/* The sum of each row's values or, given their centers, of their squared deviations. */
VEC_INLINE void group_sums(double *totals, pk_floats x, int64_t rows, const real *centers,
                           int64_t n) {
    UNROLLED for (int r = 0; r < GROUP_ROWS; r += SIDE_BY_SIDE) {
        EACH_SUM(k) totals[r + k] = 0;
        for (int64_t start = 0; r < rows && start < n; start += PK_NORM_CHUNK) {
            short_sum sums[SIDE_BY_SIDE] = {0};
            EACH_TERM_VEC(
                imin(PK_NORM_CHUNK, n - start), EACH_SUM(k) {
                    vec v = vec_get(x, imin(r + k, rows - 1) * n + start + at, lanes);
                    if (centers) v = vec_fill_tail(v - centers[r + k], lanes, 0);
                    centers ? short_add_product(sums + k, v, v) : short_add(sums + k, v);
                });
            EACH_SUM(k) totals[r + k] += short_total(sums[k]);
        }
    }
}

VEC_INLINE void group_stats(real *stats, pk_floats x, int64_t rows, int64_t n, double eps,
                            bool center) {
    double sums[GROUP_ROWS];
    real means[GROUP_ROWS] = {0}, rstds[GROUP_ROWS];
    if (center) {
        group_sums(sums, x, rows, NULL, n);
        EACH_ROW(r) means[r] = pk_norm_mean(sums[r], n);
    }
    group_sums(sums, x, rows, means, n);
    EACH_ROW(r) rstds[r] = pk_norm_rstd(sums[r], n, eps);
    for (int r = 0; r < rows; r++) stats[2 * r] = means[r], stats[2 * r + 1] = rstds[r];
}

VEC_INLINE void forward_as(storage stored, const pk_norm_args *args, int64_t begin, int64_t end) {
    const pk_floats weight = operand(stored, args->weight), bias = operand(stored, args->bias);
    real *stats = args->stats->data;
    const int64_t n = args->x->shape[1], at_once = n > 256 ? GROUP_ROWS : 4 * GROUP_ROWS;
    for (int64_t first = begin; first < end; first += at_once) {
        int64_t last = imin(first + at_once, end);
        for (int64_t row = first; row < last; row += GROUP_ROWS)
            group_stats(stats + 2 * row, elements_of(stored, args->x, row * n),
                        imin(GROUP_ROWS, last - row), n, args->eps, args->center);
        for (int64_t row = first; row < last; row++) {
            const pk_floats x = elements_of(stored, args->x, row * n);
            const pk_floats y = elements_of(stored, args->y, row * n);
            real mean = stats[2 * row], rstd = stats[2 * row + 1];
            EACH_VEC(n, {
                vec v = (vec_get(x, at, lanes) - mean) * rstd;
                if (weight.data) v *= vec_get(weight, at, lanes);
                if (bias.data) v += vec_get(bias, at, lanes);
                vec_set(y, at, v, lanes);
            });
        }
    }
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_norm_args *args = context;
    const storage stored = STORAGE_OF(args->y, args->x, args->weight, args->bias);
    WITH_STORAGE(stored, forward_as, args, begin, end);
}

static pk_status norm(const pk_norm_args *args) {
    const int64_t *shape = args->x->shape;
    for_ranges(args->threads, shape[0], 1, 40 + 1.0 * shape[1], forward_rows, args);
    return PK_OK;
}

static bool has_parameter_grads(const pk_norm_grad_args *args) {
    return args->dweight->data || args->dbias->data;
}

/* The inputs of the backward pass, and one group of their rows. */
typedef struct {
    pk_floats g, x, weight;
    int64_t rows, n, offsets[GROUP_ROWS];
    real means[GROUP_ROWS], rstds[GROUP_ROWS];
} row_group;

VEC_INLINE vec centered_at(const row_group *it, int r, int64_t at, int lanes) {
    return vec_get(it->x, it->offsets[r] + at, lanes) - it->means[r];
}

/* Adds the sums over the rows of g * normalised x to `sums`, and those of g to the next n. */
VEC_INLINE void add_parameter_grads(real *restrict sums, const row_group *it) {
    EACH_VEC(it->n, {
        vec dweight = {0}, dbias = {0};
        EACH_ROW(r) {
            if (r >= it->rows) break;
            vec grad = vec_get(it->g, it->offsets[r] + at, lanes);
            dweight = vec_fma(grad, centered_at(it, r, at, lanes) * it->rstds[r], dweight);
            dbias += grad;
        }
        vec_store_n(sums + at, dweight + vec_load_n(sums + at, lanes), lanes);
        vec_store_n(sums + it->n + at, dbias + vec_load_n(sums + it->n + at, lanes), lanes);
    });
}

VEC_INLINE vec weighted_at(const row_group *it, int r, int64_t at, int lanes) {
    vec grad = vec_get(it->g, it->offsets[r] + at, lanes);
    return it->weight.data ? grad * vec_get(it->weight, at, lanes) : grad;
}

VEC_INLINE void group_slopes(pk_norm_slopes *slopes, const row_group *it, bool center) {
    for (int r = 0; r < it->rows; r += SIDE_BY_SIDE) {
        double sum[SIDE_BY_SIDE] = {0}, dot[SIDE_BY_SIDE] = {0};
        for (int64_t start = 0; start < it->n; start += PK_NORM_CHUNK) {
            short_sum sums[SIDE_BY_SIDE] = {0}, dots[SIDE_BY_SIDE] = {0};
            EACH_TERM_VEC(
                imin(PK_NORM_CHUNK, it->n - start), EACH_SUM(k) {
                    vec u = weighted_at(it, r + k, start + at, lanes);
                    short_add(sums + k, u);
                    short_add_product(dots + k, u, centered_at(it, r + k, start + at, lanes));
                });
            EACH_SUM(k) sum[k] += short_total(sums[k]), dot[k] += short_total(dots[k]);
        }
        EACH_SUM(k) {
            slopes[r + k] = pk_layer_norm_slopes(sum[k], dot[k], it->n, it->rstds[r + k], center);
        }
    }
}

/* dx = (u - mean(u) - z * mean(u * z)) * rstd + addend, where u = g * weight and z is the
 * normalised x. dx may be the same memory as g or the addend. */
VEC_INLINE void input_grad(pk_floats dx, pk_floats addend, const row_group *it, bool center) {
    pk_norm_slopes slopes[GROUP_ROWS];
    group_slopes(slopes, it, center);
    for (int r = 0; r < it->rows; r++) {
        const real shift = slopes[r].shift, slope = slopes[r].slope, rstd = it->rstds[r];
        EACH_VEC(it->n, {
            vec u = weighted_at(it, r, at, lanes) - shift;
            vec v = vec_fma(centered_at(it, r, at, lanes) * rstd, vec_splat(-slope), u) * rstd;
            if (addend.data) v = vec_as_stored(dx, v) + vec_get(addend, it->offsets[r] + at, lanes);
            vec_set(dx, it->offsets[r] + at, v, lanes);
        });
    }
}

VEC_INLINE void backward_as(storage stored, const pk_norm_grad_args *args, int64_t begin,
                            int64_t end) {
    const int64_t n = args->x->shape[1];
    const real *stats = args->stats->data;
    const pk_floats dx = operand(stored, args->dx), addend = operand(stored, args->addend);
    row_group it = {operand(stored, args->g), operand(stored, args->x),
                    operand(stored, args->weight), .n = n};
    for (int64_t row = begin; row < end; row += GROUP_ROWS) {
        it.rows = imin(GROUP_ROWS, end - row);
        EACH_ROW(r) {
            const int64_t own = row + imin(r, it.rows - 1);
            it.offsets[r] = own * n, it.means[r] = stats[2 * own], it.rstds[r] = stats[2 * own + 1];
        }
        if (has_parameter_grads(args)) {
            real *sums = (real *)args->scratch + row / PK_NORM_BLOCK_ROWS * 2 * n;
            if (row % PK_NORM_BLOCK_ROWS == 0) memset(sums, 0, 2 * n * sizeof(real));
            add_parameter_grads(sums, &it);
        }
        if (dx.data) input_grad(dx, addend, &it, args->center);
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_norm_grad_args *args = context;
    const storage stored = STORAGE_OF(args->dx, args->g, args->x, args->weight, args->addend);
    WITH_STORAGE(stored, backward_as, args, begin, end);
}

static void add_blocks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    enum { COLUMNS_AT_ONCE = 128 };
    const pk_norm_grad_args *args = context;
    const int64_t n = args->x->shape[1], blocks = ceil_div(args->x->shape[0], PK_NORM_BLOCK_ROWS);
    for (int which = 0; which < 2; which++) {
        const pk_floats out = floats_of(which ? args->dbias : args->dweight);
        for (int64_t at = begin; out.data && at < end; at += COLUMNS_AT_ONCE) {
            int64_t width = imin(COLUMNS_AT_ONCE, end - at);
            double totals[COLUMNS_AT_ONCE] = {0};
            for (int64_t block = 0; block < blocks; block++) {
                const real *sums = (const real *)args->scratch + (2 * block + which) * n + at;
                for (int64_t i = 0; i < width; i++) totals[i] += sums[i];
            }
            for (int64_t i = 0; i < width; i++) pk_set(out, at + i, (real)totals[i]);
        }
    }
}

static pk_status norm_grad(const pk_norm_grad_args *args) {
    int64_t rows = args->x->shape[0], n = args->x->shape[1];
    if (n == 0) return PK_OK;
    for_ranges(args->threads, rows, has_parameter_grads(args) ? PK_NORM_BLOCK_ROWS : 1,
               40 + 1.5 * n, backward_rows, args);
    if (has_parameter_grads(args))
        for_ranges(args->threads, n, 16, 1.0 * rows / PK_NORM_BLOCK_ROWS, add_blocks, args);
    return PK_OK;
}

static size_t norm_grad_scratch(const pk_norm_grad_args *args) {
    const int64_t *shape = args->x->shape;
    return has_parameter_grads(args)
               ? ceil_div(shape[0], PK_NORM_BLOCK_ROWS) * 2 * shape[1] * sizeof(real)
               : 0;
}

PK_KERNEL(norm, norm)
PK_KERNEL_WITH_SCRATCH(norm_grad, norm_grad, norm_grad_scratch)
