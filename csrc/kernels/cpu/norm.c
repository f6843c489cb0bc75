/* Layer norm, and RMS norm where the mean is taken as zero. */
#include "rows.h"

/* The parameters' gradients are summed over fixed chunks of rows, then over the chunks in order. */
enum { CHUNK = 32 };

/* Short rows go through each stage several at a time, so that their latencies overlap. */
static int64_t rows_at_once(int64_t n) {
    return n > 512 ? 1 : 8;
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const real *x = call->in[0].data, *weight = call->in[1].data, *bias = call->in[2].data;
    real *y = call->out[0].data, *stats = call->out[1].data;
    const int64_t n = call->in[0].shape[1], block = rows_at_once(n);
    const double eps = call->param[0].f;
    for (int64_t first = begin; first < end; first += block) {
        int64_t last = at_most(first + block, end);
        for (int64_t row = first; row < last; row++) {
            row_sum sum = {0};
            if (call->param[1].i)
                EACH_VEC(n, row_add(&sum, row_load(x + row * n + at, lanes), lanes));
            stats[2 * row] = call->param[1].i ? row_total(sum) / n : 0;
        }
        for (int64_t row = first; row < last; row++) {
            row_sum squares = {0};
            real mean = stats[2 * row];
            EACH_VEC(n, {
                vec centered = row_load(x + row * n + at, lanes) - mean;
                row_add(&squares, centered * centered, lanes);
            });
            stats[2 * row + 1] = 1 / sqrt(row_total(squares) / n + eps);
        }
        for (int64_t row = first; row < last; row++) {
            real mean = stats[2 * row], inverse = stats[2 * row + 1];
            EACH_VEC(n, {
                vec v = (row_load(x + row * n + at, lanes) - mean) * inverse;
                if (weight) v *= row_load(weight + at, lanes);
                if (bias) v += row_load(bias + at, lanes);
                row_store(y + row * n + at, v, lanes);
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

/* Adds the sums over some rows of g * normalised x to `sums`, and those of g to the next n. */
static void sum_rows(real *sums, const real *g, const real *x, const real *stats, int64_t rows,
                     int64_t n) {
    EACH_VEC(n, {
        vec dweight = {0}, dbias = {0};
        for (int64_t row = 0; row < rows; row++) {
            vec grad = row_load(g + row * n + at, lanes);
            vec unit = (row_load(x + row * n + at, lanes) - stats[2 * row]) * stats[2 * row + 1];
            dweight = vec_fma(grad, unit, dweight);
            dbias += grad;
        }
        row_store(sums + at, dweight + row_load(sums + at, lanes), lanes);
        row_store(sums + n + at, dbias + row_load(sums + n + at, lanes), lanes);
    });
}

/* dx = (u - mean(u) - unit * mean(u * unit)) / deviation, where u = g * weight. dx may be g. */
static void input_grad(real *dx, const real *g, const real *x, const real *weight,
                       const real *stats, int64_t rows, int64_t n, bool center) {
    real shifts[CHUNK], slopes[CHUNK];
    for (int64_t row = 0; row < rows; row++) {
        row_sum sum = {0}, along = {0};
        real mean = stats[2 * row], inverse = stats[2 * row + 1];
        EACH_VEC(n, {
            vec u = row_load(g + row * n + at, lanes);
            if (weight) u *= row_load(weight + at, lanes);
            row_add(&sum, u, lanes);
            row_add(&along, u * (row_load(x + row * n + at, lanes) - mean), lanes);
        });
        shifts[row] = center ? row_total(sum) / n : 0;
        slopes[row] = row_total(along) / n * inverse;
    }
    for (int64_t row = 0; row < rows; row++) {
        real mean = stats[2 * row], inverse = stats[2 * row + 1];
        real shift = shifts[row], slope = slopes[row];
        EACH_VEC(n, {
            vec u = row_load(g + row * n + at, lanes);
            if (weight) u *= row_load(weight + at, lanes);
            vec unit = (row_load(x + row * n + at, lanes) - mean) * inverse;
            row_store(dx + row * n + at, (u - shift - unit * slope) * inverse, lanes);
        });
    }
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const int64_t n = call->in[1].shape[1], block = n > 512 ? 4 : 8; /* divides CHUNK */
    real *dx = call->out[0].data;
    for (int64_t row = begin; row < end; row += block) {
        const real *g = (const real *)call->in[0].data + row * n;
        const real *x = (const real *)call->in[1].data + row * n;
        const real *stats = (const real *)call->in[3].data + row * 2;
        int64_t rows = at_most(block, end - row);
        if (wants_sums(call)) {
            real *sums = (real *)call->scratch + row / CHUNK * 2 * n;
            if (row % CHUNK == 0) memset(sums, 0, 2 * n * sizeof(real));
            sum_rows(sums, g, x, stats, rows, n);
        }
        if (dx) input_grad(dx + row * n, g, x, call->in[2].data, stats, rows, n, call->param[0].i);
    }
}

static void add_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    enum { TILE = 128 };
    const pk_call *call = context;
    const int64_t n = call->in[1].shape[1], chunks = groups_of(CHUNK, call->in[1].shape[0]);
    for (int which = 0; which < 2; which++) {
        real *out = call->out[1 + which].data;
        for (int64_t at = begin; out && at < end; at += TILE) {
            int64_t width = at_most(TILE, end - at);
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
    return wants_sums(call) ? groups_of(CHUNK, shape[0]) * 2 * shape[1] * sizeof(real) : 0;
}

const pk_kernel PK_SYMBOL(norm) = {norm, NULL};
const pk_kernel PK_SYMBOL(norm_grad) = {norm_grad, norm_grad_scratch};
