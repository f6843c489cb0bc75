/* Softmax, its logarithms and cross-entropy. A block has one row. */
#include "row_scalars.h"
#include "sums.cuh"

/* A zero comes out as +0, so the order of the comparisons does not matter. */
DEVICE real row_max(pk_floats x, Index n) {
    return row_reduce<MaxNumber>(n, [&](Index i) { return pk_get(x, i); }) + 0;
}

DEVICE real exp_at(pk_floats x, Index i, real shift) {
    return pk_exp(pk_get(x, i) - shift);
}

DEVICE double sum_of_exps(pk_floats x, Index n, real shift) {
    return sum_by_lanes(n, [&](Index i) { return exp_at(x, i, shift); });
}

KERNEL softmax_kernel(const Status *status, pk_floats y, pk_floats x, Index n, Index kind) {
    if (status->fault) return;
    x = pk_floats_from(x, blockIdx.x * n);
    real shift = row_max(x, n);
    if (kind == PK_SOFTMAX_LOGSUMEXP && pk_abs(shift) == PK_INF) shift = 0;
    const double sum = sum_of_exps(x, n, shift);
    const real log_sum = pk_log_of_sum(sum), factor = pk_softmax_factor(sum);
    if (kind == PK_SOFTMAX_LOGSUMEXP) {
        if (threadIdx.x == 0) pk_set(y, blockIdx.x, shift + log_sum);
        return;
    }
    y = pk_floats_from(y, blockIdx.x * n);
    each_in_row(n, [&](Index i) {
        pk_set(y, i,
               kind == PK_SOFTMAX_PLAIN ? exp_at(x, i, shift) * factor
                                        : pk_get(x, i) - shift - log_sum);
    });
}

KERNEL softmax_grad_kernel(const Status *status, pk_floats dx, pk_floats g, pk_floats saved,
                           Index n, Index kind) {
    if (status->fault) return;
    dx = pk_floats_from(dx, blockIdx.x * n);
    saved = pk_floats_from(saved, blockIdx.x * n);
    if (kind == PK_SOFTMAX_LOGSUMEXP) {
        const real upstream = pk_get(g, blockIdx.x), max = row_max(saved, n);
        const real shift = pk_logsumexp_grad_shift(max);
        const real factor = pk_logsumexp_grad_factor(upstream, max, sum_of_exps(saved, n, shift));
        return each_in_row(n, [&](Index i) { pk_set(dx, i, exp_at(saved, i, shift) * factor); });
    }
    g = pk_floats_from(g, blockIdx.x * n);
    const real sum = (real)sum_by_lanes(n, [&](Index i) {
        return kind == PK_SOFTMAX_PLAIN ? pk_get(g, i) * pk_get(saved, i) : pk_get(g, i);
    });
    each_in_row(n, [&](Index i) {
        const real own = pk_get(g, i), y = pk_get(saved, i);
        pk_set(dx, i, kind == PK_SOFTMAX_PLAIN ? (own - sum) * y : own - pk_exp(y) * sum);
    });
}

KERNEL cross_entropy_kernel(const Status *status, pk_floats losses, real *stats, pk_floats logits,
                            const Index *targets, Index n, Index ignored) {
    if (status->fault) return;
    const Index row = blockIdx.x, target = targets[row];
    real max = 0, log_sum = 0, loss = 0;
    if (target != ignored) {
        logits = pk_floats_from(logits, row * n);
        max = row_max(logits, n);
        log_sum = pk_log_of_sum(sum_of_exps(logits, n, max));
        loss = pk_row_loss(pk_get(logits, target), max, log_sum);
    }
    if (threadIdx.x == 0) {
        pk_set(losses, row, loss);
        stats[2 * row] = max;
        stats[2 * row + 1] = log_sum;
    }
}

/* One block counts the targets, and adds up the losses. */
KERNEL cross_entropy_total_kernel(const Status *status, pk_floats loss, Index *count,
                                  pk_floats losses, const Index *targets, Index rows, Index ignored,
                                  Index reduction) {
    if (status->fault) return;
    Index kept = row_reduce<Sum<Index>>(rows, [&](Index i) { return targets[i] != ignored; });
    if (threadIdx.x == 0) *count = kept;
    if (reduction == PK_LOSS_NONE) return;
    const double sum = sum_in_order(rows, [&](Index i) { return pk_get(losses, i); });
    if (threadIdx.x == 0) pk_set(loss, 0, pk_total_loss(sum, kept, reduction));
}

KERNEL cross_entropy_grad_kernel(const Status *status, pk_floats dlogits, pk_floats logits,
                                 const Index *targets, const real *stats, const Index *count,
                                 pk_floats g, Index n, Index ignored, Index reduction) {
    if (status->fault) return;
    const Index row = blockIdx.x, target = targets[row];
    dlogits = pk_floats_from(dlogits, row * n);
    logits = pk_floats_from(logits, row * n);
    if (target == ignored) return each_in_row(n, [&](Index i) { pk_set(dlogits, i, 0); });
    const real upstream = pk_get(g, reduction == PK_LOSS_NONE ? row : 0), max = stats[2 * row];
    const pk_loss_slopes s = pk_loss_slopes_of(upstream, stats[2 * row + 1], *count, reduction);
    each_in_row(n, [&](Index i) {
        const real share = exp_at(logits, i, max) * s.factor;
        pk_set(dlogits, i, i == target ? share - s.scale : share);
    });
}
