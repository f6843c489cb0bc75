#include "rows.h"

enum { SOFTMAX, LOG_SOFTMAX, LOGSUMEXP };

static void softmax_row(real *y, const real *x, int64_t n) {
    real inverse = 1 / row_exps(y, x, row_max(x, n), 1, n);
    EACH_VEC(n, vec_store_n(y + at, vec_load_n(y + at, lanes) * inverse, lanes));
}

static void log_softmax_row(real *y, const real *x, int64_t n) {
    real most = row_max(x, n), log_sum = pk_log(row_exps(NULL, x, most, 1, n));
    EACH_VEC(n, vec_store_n(y + at, vec_load_n(x + at, lanes) - most - log_sum, lanes));
}

static real logsumexp_row(const real *x, int64_t n) {
    real most = row_max(x, n);
    if (!isinf(most)) return most + pk_log(row_exps(NULL, x, most, 1, n));
    for (int64_t i = 0; i < n; i++)
        if (isnan(x[i])) return x[i];
    return most;
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const real *x = call->in[0].data;
    real *y = call->out[0].data;
    int64_t n = call->in[0].shape[1], kind = call->param[0].i;
    for (int64_t row = begin; row < end; row++) {
        if (kind == SOFTMAX) softmax_row(y + row * n, x + row * n, n);
        if (kind == LOG_SOFTMAX) log_softmax_row(y + row * n, x + row * n, n);
        if (kind == LOGSUMEXP) y[row] = logsumexp_row(x + row * n, n);
    }
}

static void softmax_grad_row(real *dx, const real *g, const real *y, int64_t n) {
    row_sum sum = {0};
    EACH_VEC(n, row_add(&sum, vec_load_n(g + at, lanes) * vec_load_n(y + at, lanes), lanes));
    real mean = row_total(sum);
    EACH_VEC(n, {
        vec_store_n(dx + at, (vec_load_n(g + at, lanes) - mean) * vec_load_n(y + at, lanes), lanes);
    });
}

static void log_softmax_grad_row(real *dx, const real *g, const real *y, int64_t n) {
    row_sum sum = {0};
    EACH_VEC(n, row_add(&sum, vec_load_n(g + at, lanes), lanes));
    real total = row_total(sum);
    EACH_VEC(n, {
        vec share = vec_exp(vec_load_n(y + at, lanes)) * total;
        vec_store_n(dx + at, vec_load_n(g + at, lanes) - share, lanes);
    });
}

static void logsumexp_grad_row(real *dx, real g, const real *x, int64_t n) {
    real most = row_max(x, n);
    double sum = row_exps(dx, x, most == -INFINITY ? 0 : most, 1, n);
    /* A row of -inf sums to 0 and its gradient is 0. One with +inf has NaN there, else 0. */
    real scale = sum == 0 || most == INFINITY ? g : g / sum;
    EACH_VEC(n, vec_store_n(dx + at, vec_load_n(dx + at, lanes) * scale, lanes));
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const real *g = call->in[0].data;
    int64_t n = call->out[0].shape[1], kind = call->param[0].i;
    for (int64_t row = begin; row < end; row++) {
        real *dx = (real *)call->out[0].data + row * n;
        const real *saved = (const real *)call->in[1].data + row * n;
        if (kind == SOFTMAX) softmax_grad_row(dx, g + row * n, saved, n);
        if (kind == LOG_SOFTMAX) log_softmax_grad_row(dx, g + row * n, saved, n);
        if (kind == LOGSUMEXP) logsumexp_grad_row(dx, g[row], saved, n);
    }
}

static pk_status softmax(const pk_call *call) {
    const int64_t *shape = call->in[0].shape;
    if (pk_size(&call->out[0]) == 0) return PK_OK;
    for_ranges(call->threads, shape[0], 1, 40 + 2.0 * shape[1], forward_rows, call);
    return PK_OK;
}

static pk_status softmax_grad(const pk_call *call) {
    const int64_t *shape = call->out[0].shape;
    if (shape[1] == 0) return PK_OK;
    for_ranges(call->threads, shape[0], 1, 20 + 1.0 * shape[1], backward_rows, call);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(softmax) = {softmax, NULL};
const pk_kernel PK_SYMBOL(softmax_grad) = {softmax_grad, NULL};
