/* Softmax, log-softmax and log-sum-exp along rows, and their gradients. */
#include "rows.h"

enum { GROUP_ROWS = 16, GROUP_ELEMENTS = 1024 };

/* A short row is one long chain of dependent steps. So rows go through each step in groups that fit
 * in L1, and the CPU overlaps their chains. */
static int rows_in_group(int64_t n, int64_t left) {
    int64_t rows = n * GROUP_ROWS <= GROUP_ELEMENTS ? GROUP_ROWS : 1;
    return (int)(rows < left ? rows : left);
}

static void softmax_group(real *y, const real *x, int rows, int64_t n) {
    real max[GROUP_ROWS], inverse[GROUP_ROWS];
    for (int r = 0; r < rows; r++) max[r] = row_max(x + r * n, n);
    for (int r = 0; r < rows; r++) inverse[r] = 1 / row_exps(y + r * n, x + r * n, max[r], 1, n);
    for (int r = 0; r < rows; r++, y += n)
        EACH_VEC(n, vec_store_n(y + at, vec_load_n(y + at, lanes) * inverse[r], lanes));
}

static void log_softmax_group(real *y, const real *x, int rows, int64_t n) {
    real max[GROUP_ROWS], log_sum[GROUP_ROWS];
    for (int r = 0; r < rows; r++) max[r] = row_max(x + r * n, n);
    for (int r = 0; r < rows; r++) log_sum[r] = row_exps(NULL, x + r * n, max[r], 1, n);
    for (int r = 0; r < rows; r++) log_sum[r] = pk_log(log_sum[r]);
    for (int r = 0; r < rows; r++, x += n, y += n)
        EACH_VEC(n, vec_store_n(y + at, vec_load_n(x + at, lanes) - max[r] - log_sum[r], lanes));
}

static real logsumexp_row(const real *x, int64_t n) {
    real max = row_max(x, n);
    if (!isinf(max)) return max + pk_log(row_exps(NULL, x, max, 1, n));
    for (int64_t i = 0; i < n; i++)
        if (isnan(x[i])) return x[i];
    return max;
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_softmax_args *args = context;
    const real *x = args->x->data;
    real *y = args->y->data;
    int64_t n = args->x->shape[1], kind = args->kind;
    for (int64_t row = begin, rows; row < end; row += rows) {
        rows = kind == PK_SOFTMAX_LOGSUMEXP ? 1 : rows_in_group(n, end - row);
        if (kind == PK_SOFTMAX_PLAIN) softmax_group(y + row * n, x + row * n, (int)rows, n);
        if (kind == PK_SOFTMAX_LOG) log_softmax_group(y + row * n, x + row * n, (int)rows, n);
        if (kind == PK_SOFTMAX_LOGSUMEXP) y[row] = logsumexp_row(x + row * n, n);
    }
}

static real row_dot(const real *g, const real *y, int64_t n) {
    row_sum sum = {0};
    EACH_VEC(n, row_add(&sum, vec_load_n(g + at, lanes) * vec_load_n(y + at, lanes), lanes));
    return row_total(sum);
}

static void softmax_grad_group(real *dx, const real *g, const real *y, int rows, int64_t n) {
    real mean[GROUP_ROWS];
    for (int r = 0; r < rows; r++) mean[r] = row_dot(g + r * n, y + r * n, n);
    for (int r = 0; r < rows; r++, dx += n, g += n, y += n)
        EACH_VEC(n, {
            vec centred = vec_load_n(g + at, lanes) - mean[r];
            vec_store_n(dx + at, centred * vec_load_n(y + at, lanes), lanes);
        });
}

static void log_softmax_grad_group(real *dx, const real *g, const real *y, int rows, int64_t n) {
    real total[GROUP_ROWS];
    for (int r = 0; r < rows; r++) {
        row_sum sum = {0};
        EACH_VEC(n, row_add(&sum, vec_load_n(g + r * n + at, lanes), lanes));
        total[r] = row_total(sum);
    }
    for (int r = 0; r < rows; r++, dx += n, g += n, y += n)
        EACH_VEC(n, {
            vec share = vec_exp(vec_load_n(y + at, lanes)) * total[r];
            vec_store_n(dx + at, vec_load_n(g + at, lanes) - share, lanes);
        });
}

static void logsumexp_grad_row(real *dx, real g, const real *x, int64_t n) {
    real max = row_max(x, n);
    double sum = row_exps(dx, x, max == -INFINITY ? 0 : max, 1, n);
    /* A row of all -inf sums to 0, and its gradient is 0. In a row with +inf, the gradient is NaN
     * at each +inf and 0 elsewhere. Neither case may divide by the sum. */
    real scale = sum == 0 || max == INFINITY ? g : g / sum;
    EACH_VEC(n, vec_store_n(dx + at, vec_load_n(dx + at, lanes) * scale, lanes));
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_softmax_grad_args *args = context;
    const real *g = args->g->data;
    int64_t n = args->dx->shape[1], kind = args->kind;
    for (int64_t row = begin, rows; row < end; row += rows) {
        rows = kind == PK_SOFTMAX_LOGSUMEXP ? 1 : rows_in_group(n, end - row);
        real *dx = (real *)args->dx->data + row * n;
        const real *saved = (const real *)args->saved->data + row * n;
        if (kind == PK_SOFTMAX_PLAIN) softmax_grad_group(dx, g + row * n, saved, (int)rows, n);
        if (kind == PK_SOFTMAX_LOG) log_softmax_grad_group(dx, g + row * n, saved, (int)rows, n);
        if (kind == PK_SOFTMAX_LOGSUMEXP) logsumexp_grad_row(dx, g[row], saved, n);
    }
}

static pk_status softmax(const pk_softmax_args *args) {
    const int64_t *shape = args->x->shape;
    if (pk_size(args->y) == 0) return PK_OK;
    for_ranges(args->threads, shape[0], 1, 40 + 2.0 * shape[1], forward_rows, args);
    return PK_OK;
}

static pk_status softmax_grad(const pk_softmax_grad_args *args) {
    const int64_t *shape = args->dx->shape;
    if (shape[1] == 0) return PK_OK;
    for_ranges(args->threads, shape[0], 1, 20 + 1.0 * shape[1], backward_rows, args);
    return PK_OK;
}

PK_KERNEL(softmax, softmax)
PK_KERNEL(softmax_grad, softmax_grad)
