/* Layer norm, and RMS norm where the mean is taken as zero. */
#include "rows.h"

/* The parameters' gradients are summed over fixed chunks of rows, then over the chunks in order. */
enum { CHUNK = 32 };

/* Rows are summed in groups, so that the latencies of their additions overlap. A short group
 * repeats its last row. */
enum { GROUP = 4 };
#define EACH_ROW(r) UNROLLED for (int r = 0; r < GROUP; r++)

/* Sums run in `real` over spans of this many values, and in float64 from span to span. */
enum { SPAN = 32 * LANES };

static void group_offsets(int64_t *offsets, int64_t rows, int64_t n) {
    EACH_ROW(r) offsets[r] = imin(r, rows - 1) * n;
}

VEC_INLINE double span_total(vec v) {
    row_sum sum = {-(vec_f64){0}, -(vec_f64){0}}; /* adding to -0 is free, and to +0 is not */
    row_add(&sum, v, LANES);
    return row_total(sum);
}

/* The mean of each row's values or, given their centers, of their squared deviations. */
VEC_INLINE void group_means(double *means, const real *x, const int64_t *offsets,
                            const real *centers, int64_t n) {
    EACH_ROW(r) means[r] = 0;
    for (int64_t start = 0; start < n; start += SPAN, x += SPAN) {
        vec sums[GROUP] = {{0}};
        EACH_VEC(
            imin(SPAN, n - start), EACH_ROW(r) {
                vec v = vec_load_n(x + offsets[r] + at, lanes);
                if (centers) v = vec_fill_tail(v - centers[r], lanes, 0);
                sums[r] = centers ? vec_fma(v, v, sums[r]) : sums[r] + v;
            });
        EACH_ROW(r) means[r] += span_total(sums[r]);
    }
    EACH_ROW(r) means[r] /= n;
}

static void group_stats(real *stats, const real *x, int64_t rows, int64_t n, double eps,
                        bool center) {
    int64_t offsets[GROUP];
    group_offsets(offsets, rows, n);
    double means[GROUP] = {0}, variances[GROUP];
    real centers[GROUP], inverses[GROUP];
    if (center) group_means(means, x, offsets, NULL, n);
    EACH_ROW(r) centers[r] = means[r];
    group_means(variances, x, offsets, centers, n);
    EACH_ROW(r) inverses[r] = 1 / pk_sqrt(variances[r] + eps);
    for (int r = 0; r < rows; r++) stats[2 * r] = centers[r], stats[2 * r + 1] = inverses[r];
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const real *x = call->in[0].data, *weight = call->in[1].data, *bias = call->in[2].data;
    real *y = call->out[0].data, *stats = call->out[1].data;
    const int64_t n = call->in[0].shape[1], block = n > 256 ? GROUP : 4 * GROUP;
    for (int64_t first = begin; first < end; first += block) {
        int64_t last = imin(first + block, end);
        for (int64_t row = first; row < last; row += GROUP)
            group_stats(stats + 2 * row, x + row * n, imin(GROUP, last - row), n, call->param[0].f,
                        call->param[1].i);
        for (int64_t row = first; row < last; row++) {
            real mean = stats[2 * row], inverse = stats[2 * row + 1];
            EACH_VEC(n, {
                vec v = (vec_load_n(x + row * n + at, lanes) - mean) * inverse;
                if (weight) v *= vec_load_n(weight + at, lanes);
                if (bias) v += vec_load_n(bias + at, lanes);
                vec_store_n(y + row * n + at, v, lanes);
            });
        }
    }
}

static pk_status norm(const pk_call *call) {
    const int64_t *shape = call->in[0].shape;
    for_ranges(call->threads, shape[0], 1, 40 + 1.0 * shape[1], forward_rows, call);
    return PK_OK;
}

static bool wants_sums(const pk_call *call) {
    return call->out[1].data || call->out[2].data;
}

/* What a group's backward reads. */
typedef struct {
    const real *g, *x, *weight;
    int64_t rows, n, offsets[GROUP];
    real means[GROUP], inverses[GROUP];
} group;

VEC_INLINE vec unit_at(const group *it, int r, int64_t at, int lanes) {
    return (vec_load_n(it->x + it->offsets[r] + at, lanes) - it->means[r]) * it->inverses[r];
}

/* Adds the sums over the rows of g * normalised x to `sums`, and those of g to the next n. */
VEC_INLINE void sum_rows(real *restrict sums, const group *it) {
    EACH_VEC(it->n, {
        vec dweight = {0}, dbias = {0};
        EACH_ROW(r) {
            if (r >= it->rows) break;
            vec grad = vec_load_n(it->g + it->offsets[r] + at, lanes);
            dweight = vec_fma(grad, unit_at(it, r, at, lanes), dweight);
            dbias += grad;
        }
        vec_store_n(sums + at, dweight + vec_load_n(sums + at, lanes), lanes);
        vec_store_n(sums + it->n + at, dbias + vec_load_n(sums + it->n + at, lanes), lanes);
    });
}

VEC_INLINE vec weighted_at(const group *it, int r, int64_t at, int lanes) {
    vec grad = vec_load_n(it->g + it->offsets[r] + at, lanes);
    return it->weight ? grad * vec_load_n(it->weight + at, lanes) : grad;
}

/* dx = (u - mean(u) - unit * mean(u * unit)) / deviation + addend, where u = g * weight. dx may be
 * g or the addend. */
VEC_INLINE void input_grad(real *dx, const real *addend, const group *it, bool center) {
    const int64_t n = it->n;
    double shifts[GROUP] = {0}, slopes[GROUP] = {0};
    for (int64_t start = 0; start < n; start += SPAN) {
        vec sums[GROUP] = {{0}}, along[GROUP] = {{0}};
        EACH_VEC(
            imin(SPAN, n - start), EACH_ROW(r) {
                vec u = weighted_at(it, r, start + at, lanes);
                vec centered =
                    vec_load_n(it->x + it->offsets[r] + start + at, lanes) - it->means[r];
                sums[r] += u;
                along[r] = vec_fma(u, centered, along[r]);
            });
        EACH_ROW(r) shifts[r] += span_total(sums[r]), slopes[r] += span_total(along[r]);
    }
    const double share = 1.0 / n;
    for (int r = 0; r < it->rows; r++) {
        real shift = center ? shifts[r] * share : 0, slope = slopes[r] * share * it->inverses[r];
        EACH_VEC(n, {
            vec u = weighted_at(it, r, at, lanes) - shift;
            vec v = vec_fma(unit_at(it, r, at, lanes), vec_splat(-slope), u);
            v *= it->inverses[r];
            if (addend) v += vec_load_n(addend + r * n + at, lanes);
            vec_store_n(dx + r * n + at, v, lanes);
        });
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const int64_t n = call->in[1].shape[1];
    const real *g = call->in[0].data, *x = call->in[1].data, *stats = call->in[3].data;
    const real *addend = call->in[4].data;
    real *dx = call->out[0].data;
    for (int64_t row = begin; row < end; row += GROUP) {
        group it = {g + row * n, x + row * n, call->in[2].data, imin(GROUP, end - row), .n = n};
        group_offsets(it.offsets, it.rows, n);
        EACH_ROW(r) {
            const real *own = stats + 2 * (row + imin(r, it.rows - 1));
            it.means[r] = own[0], it.inverses[r] = own[1];
        }
        if (wants_sums(call)) {
            real *sums = (real *)call->scratch + row / CHUNK * 2 * n;
            if (row % CHUNK == 0) memset(sums, 0, 2 * n * sizeof(real));
            sum_rows(sums, &it);
        }
        if (dx) input_grad(dx + row * n, addend ? addend + row * n : NULL, &it, call->param[0].i);
    }
}

static void add_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    enum { TILE = 128 };
    const pk_call *call = context;
    const int64_t n = call->in[1].shape[1], chunks = ceil_div(call->in[1].shape[0], CHUNK);
    for (int which = 0; which < 2; which++) {
        real *out = call->out[1 + which].data;
        for (int64_t at = begin; out && at < end; at += TILE) {
            int64_t width = imin(TILE, end - at);
            double totals[TILE] = {0};
            for (int64_t chunk = 0; chunk < chunks; chunk++) {
                const real *sums = (const real *)call->scratch + (2 * chunk + which) * n + at;
                for (int64_t i = 0; i < width; i++) totals[i] += sums[i];
            }
            for (int64_t i = 0; i < width; i++) out[at + i] = totals[i];
        }
    }
}

static pk_status norm_grad(const pk_call *call) {
    int64_t rows = call->in[1].shape[0], n = call->in[1].shape[1];
    if (n == 0) return PK_OK;
    for_ranges(call->threads, rows, wants_sums(call) ? CHUNK : 1, 40 + 1.5 * n, backward_rows,
               call);
    if (wants_sums(call)) for_ranges(call->threads, n, 16, 1.0 * rows / CHUNK, add_chunks, call);
    return PK_OK;
}

static size_t norm_grad_scratch(const pk_call *call) {
    const int64_t *shape = call->in[1].shape;
    return wants_sums(call) ? ceil_div(shape[0], CHUNK) * 2 * shape[1] * sizeof(real) : 0;
}

const pk_kernel PK_SYMBOL(norm) = {norm, NULL};
const pk_kernel PK_SYMBOL(norm_grad) = {norm_grad, norm_grad_scratch};
