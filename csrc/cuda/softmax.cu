/* Softmax, its logarithms and cross-entropy. A block has one row. */
#include "elementary.h"
#include "reductions.cuh"

DEVICE real row_max(const real *x, Index n) {
    return row_reduce<Max<real>>(n, [&](Index i) { return x[i]; });
}

DEVICE real sum_of_exps(const real *x, Index n, real shift) {
    return row_reduce<Sum<real>>(n, [&](Index i) { return pk_exp(x[i] - shift); });
}

KERNEL softmax_kernel(const Status *status, real *y, const real *x, Index n, Index kind) {
    if (status->fault) return;
    x += blockIdx.x * n;
    real shift = row_max(x, n);
    if (kind == PK_SOFTMAX_LOGSUMEXP && pk_abs(shift) == PK_INF) shift = 0;
    real sum = sum_of_exps(x, n, shift), log_sum = pk_log(sum);
    if (kind == PK_SOFTMAX_LOGSUMEXP) {
        if (threadIdx.x == 0) y[blockIdx.x] = shift + log_sum;
        return;
    }
    y += blockIdx.x * n;
    each_in_row(n, [&](Index i) {
        y[i] = kind == PK_SOFTMAX_PLAIN ? pk_exp(x[i] - shift) / sum : x[i] - shift - log_sum;
    });
}

KERNEL softmax_grad_kernel(const Status *status, real *dx, const real *g, const real *saved,
                           Index n, Index kind) {
    if (status->fault) return;
    dx += blockIdx.x * n;
    saved += blockIdx.x * n;
    if (kind == PK_SOFTMAX_LOGSUMEXP) {
        real upstream = g[blockIdx.x], max = row_max(saved, n);
        real shift = max == -PK_INF ? 0 : max, sum = sum_of_exps(saved, n, shift);
        if (pk_abs(max) == PK_INF) sum = 1;
        each_in_row(n, [&](Index i) { dx[i] = upstream * (pk_exp(saved[i] - shift) / sum); });
        return;
    }
    g += blockIdx.x * n;
    real sum = row_reduce<Sum<real>>(
        n, [&](Index i) { return kind == PK_SOFTMAX_PLAIN ? g[i] * saved[i] : g[i]; });
    each_in_row(n, [&](Index i) {
        dx[i] = kind == PK_SOFTMAX_PLAIN ? (g[i] - sum) * saved[i]
                                         : pk_fma(-pk_exp(saved[i]), sum, g[i]);
    });
}

KERNEL cross_entropy_kernel(const Status *status, real *losses, real *stats, const real *logits,
                            const Index *targets, Index n, Index ignored) {
    if (status->fault) return;
    const Index row = blockIdx.x, target = targets[row];
    real max = 0, log_sum = 0, loss = 0;
    if (target != ignored) {
        logits += row * n;
        max = row_max(logits, n);
        log_sum = pk_log(sum_of_exps(logits, n, max));
        loss = log_sum - (logits[target] - max);
    }
    if (threadIdx.x == 0) {
        losses[row] = loss;
        stats[2 * row] = max;
        stats[2 * row + 1] = log_sum;
    }
}

/* One block counts the targets, and adds up the losses. */
KERNEL cross_entropy_total_kernel(const Status *status, real *loss, Index *count,
                                  const real *losses, const Index *targets, Index rows,
                                  Index ignored, Index reduction) {
    if (status->fault) return;
    Index kept = row_reduce<Sum<Index>>(rows, [&](Index i) { return targets[i] != ignored; });
    double total = row_reduce<Sum<double>>(rows, [&](Index i) { return losses[i]; });
    if (threadIdx.x != 0) return;
    *count = kept;
    if (reduction != PK_LOSS_NONE)
        *loss = (real)(reduction == PK_LOSS_MEAN && kept ? total / kept : total);
}

KERNEL cross_entropy_grad_kernel(const Status *status, real *dlogits, const real *logits,
                                 const Index *targets, const real *stats, const Index *count,
                                 const real *g, Index n, Index ignored, Index reduction) {
    if (status->fault) return;
    const Index row = blockIdx.x, target = targets[row];
    dlogits += row * n;
    logits += row * n;
    if (target == ignored) return each_in_row(n, [&](Index i) { dlogits[i] = 0; });
    real scale = reduction == PK_LOSS_NONE ? g[row] : reduction == PK_LOSS_MEAN ? *g / *count : *g;
    real max = stats[2 * row], log_sum = stats[2 * row + 1];
    each_in_row(n, [&](Index i) {
        dlogits[i] = (pk_exp(logits[i] - max - log_sum) - (i == target ? 1 : 0)) * scale;
    });
}
