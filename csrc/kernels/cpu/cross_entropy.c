/* Cross-entropy of logits, fused with their log-softmax. */
#include "rows.h"

/* Short rows go through each stage this many at a time, so that their latencies overlap. */
enum { ROWS_AT_ONCE = 32 };

/* Each row's loss goes to the output, or to scratch if it is to be summed. */
static real *row_losses(const pk_cross_entropy_args *args) {
    return args->reduction == PK_LOSS_NONE ? args->loss->data : args->scratch;
}

static void forward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_cross_entropy_args *args = context;
    const real *logits = args->logits->data;
    const int64_t *targets = args->targets->data;
    int64_t n = args->logits->shape[1], ignored = args->ignore_index;
    int64_t at_once = n > 256 ? 1 : ROWS_AT_ONCE;
    real *stats = args->stats->data, *losses = row_losses(args);
    for (int64_t first = begin; first < end; first += at_once) {
        int64_t last = imin(first + at_once, end);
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

static pk_status cross_entropy(const pk_cross_entropy_args *args) {
    const int64_t *targets = args->targets->data;
    int64_t rows = args->logits->shape[0], n = args->logits->shape[1], count = 0;
    for (int64_t row = 0; row < rows; row++) {
        if (targets[row] == args->ignore_index) continue;
        if (targets[row] < 0 || targets[row] >= n) {
            *args->fault = (pk_fault){targets[row], n};
            return PK_BAD_INDEX;
        }
        count++;
    }
    *(int64_t *)args->count->data = count;
    for_ranges(args->threads, rows, 1, 40 + 2.0 * n, forward_rows, args);
    if (args->reduction == PK_LOSS_NONE) return PK_OK;

    const real *losses = row_losses(args);
    double total = 0;
    for (int64_t row = 0; row < rows; row++) total += losses[row];
    *(real *)args->loss->data = args->reduction == PK_LOSS_MEAN && count ? total / count : total;
    return PK_OK;
}

static size_t cross_entropy_scratch(const pk_cross_entropy_args *args) {
    return args->reduction == PK_LOSS_NONE ? 0 : args->logits->shape[0] * sizeof(real);
}

static void backward_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_cross_entropy_grad_args *args = context;
    const int64_t *targets = args->targets->data, count = *(const int64_t *)args->count->data;
    const real *stats = args->stats->data, *g = args->g->data;
    int64_t n = args->logits->shape[1], reduction = args->reduction;
    for (int64_t row = begin; row < end; row++) {
        const real *x = (const real *)args->logits->data + row * n;
        real *dx = (real *)args->dlogits->data + row * n;
        int64_t target = targets[row];
        if (target == args->ignore_index) {
            memset(dx, 0, n * sizeof(real));
            continue;
        }
        real max = stats[2 * row], log_sum = stats[2 * row + 1];
        real scale = reduction == PK_LOSS_NONE  ? g[row]
                     : reduction == PK_LOSS_SUM ? g[0]
                                                : g[0] / count;
        row_exps(dx, x, max, scale * pk_exp(-log_sum), n);
        if (target >= 0 && target < n) dx[target] -= scale;
    }
}

static pk_status cross_entropy_grad(const pk_cross_entropy_grad_args *args) {
    const int64_t *shape = args->logits->shape;
    for_ranges(args->threads, shape[0], 1, 20 + 1.5 * shape[1], backward_rows, args);
    return PK_OK;
}

PK_KERNEL_WITH_SCRATCH(cross_entropy, cross_entropy, cross_entropy_scratch)
PK_KERNEL(cross_entropy_grad, cross_entropy_grad)
