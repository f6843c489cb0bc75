#include "rows.h"

enum { NONE, SUM, MEAN };
enum { BLOCK = 32 }; /* rows go through each stage together, so that their latencies overlap */

/* Each row's loss goes to the output, or to scratch if it is to be summed. */
static real *row_losses(const pk_call *call) {
    return call->param[1].i == NONE ? call->out[0].data : call->scratch;
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const real *logits = call->in[0].data;
    const int64_t *targets = call->in[1].data;
    int64_t n = call->in[0].shape[1], ignored = call->param[0].i;
    int64_t block = n > 256 ? 1 : BLOCK;
    real *stats = call->out[1].data, *losses = row_losses(call);
    for (int64_t first = begin; first < end; first += block) {
        int64_t last = imin(first + block, end);
        for (int64_t row = first; row < last; row++)
            stats[2 * row] = targets[row] == ignored ? 0 : row_max(logits + row * n, n);
        for (int64_t row = first; row < last; row++)
            stats[2 * row + 1] = targets[row] == ignored
                                     ? 1
                                     : row_exps(NULL, logits + row * n, stats[2 * row], 1, n);
        for (int64_t row = first; row < last; row++) losses[row] = pk_log(stats[2 * row + 1]);
        for (int64_t row = first; row < last; row++) {
            stats[2 * row + 1] = losses[row];
            if (targets[row] != ignored)
                losses[row] = -(logits[row * n + targets[row]] - stats[2 * row] - losses[row]);
        }
    }
}

static pk_status cross_entropy(const pk_call *call) {
    const int64_t *targets = call->in[1].data;
    int64_t rows = call->in[0].shape[0], n = call->in[0].shape[1], count = 0;
    for (int64_t row = 0; row < rows; row++) {
        if (targets[row] == call->param[0].i) continue;
        if (targets[row] < 0 || targets[row] >= n) {
            *call->fault = (pk_fault){targets[row], n};
            return PK_BAD_INDEX;
        }
        count++;
    }
    *(int64_t *)call->out[2].data = count;
    for_ranges(call->threads, rows, 1, 40 + 2.0 * n, forward_rows, call);
    if (call->param[1].i == NONE) return PK_OK;

    const real *losses = row_losses(call);
    double total = 0;
    for (int64_t row = 0; row < rows; row++) total += losses[row];
    *(real *)call->out[0].data = call->param[1].i == MEAN && count ? total / count : total;
    return PK_OK;
}

static size_t cross_entropy_scratch(const pk_call *call) {
    return call->param[1].i == NONE ? 0 : call->in[0].shape[0] * sizeof(real);
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const int64_t *targets = call->in[1].data, count = *(const int64_t *)call->in[3].data;
    const real *stats = call->in[2].data, *g = call->in[4].data;
    int64_t n = call->in[0].shape[1], reduction = call->param[1].i;
    for (int64_t row = begin; row < end; row++) {
        const real *x = (const real *)call->in[0].data + row * n;
        real *dx = (real *)call->out[0].data + row * n;
        int64_t target = targets[row];
        if (target == call->param[0].i) {
            memset(dx, 0, n * sizeof(real));
            continue;
        }
        real most = stats[2 * row], log_sum = stats[2 * row + 1];
        real scale = reduction == NONE ? g[row] : reduction == SUM ? g[0] : g[0] / count;
        row_exps(dx, x, most, scale * pk_exp(-log_sum), n);
        if (target >= 0 && target < n) dx[target] -= scale;
    }
}

static pk_status cross_entropy_grad(const pk_call *call) {
    const int64_t *shape = call->in[0].shape;
    for_ranges(call->threads, shape[0], 1, 20 + 1.5 * shape[1], backward_rows, call);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(cross_entropy) = {cross_entropy, cross_entropy_scratch};
const pk_kernel PK_SYMBOL(cross_entropy_grad) = {cross_entropy_grad, NULL};
