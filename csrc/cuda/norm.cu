/* Layer norm and RMS norm. stats is (rows, 2): the mean, and 1 / sqrt(variance + eps). */
#include "reductions.cuh"

KERNEL norm_kernel(const Status *status, real *y, real *stats, const real *x, const real *weight,
                   const real *bias, Index n, double eps, Index center) {
    if (status->fault) return;
    const Index row = blockIdx.x;
    x += row * n;
    y += row * n;
    real mean = 0;
    if (center) {
        /* The second sum corrects the first one's rounding, which matters when the mean is far
         * larger than the deviation. */
        mean = row_reduce<Sum<real>>(n, [&](Index i) { return x[i]; }) / n;
        mean += row_reduce<Sum<real>>(n, [&](Index i) { return x[i] - mean; }) / n;
    }
    real squares = row_reduce<Sum<real>>(n, [&](Index i) { return (x[i] - mean) * (x[i] - mean); });
    real inverse = 1 / pk_sqrt(squares / n + (real)eps);
    each_in_row(n, [&](Index i) {
        y[i] = pk_fma((x[i] - mean) * inverse, weight ? weight[i] : 1, bias ? bias[i] : 0);
    });
    if (threadIdx.x == 0) {
        stats[2 * row] = mean;
        stats[2 * row + 1] = inverse;
    }
}

KERNEL norm_grad_kernel(const Status *status, real *dx, const real *g, const real *x,
                        const real *weight, const real *stats, const real *addend, Index n,
                        Index center) {
    if (status->fault) return;
    const Index row = blockIdx.x;
    dx += row * n;
    g += row * n;
    x += row * n;
    const real mean = stats[2 * row], inverse = stats[2 * row + 1];
    auto unit = [&](Index i) { return (x[i] - mean) * inverse; };
    auto weighted = [&](Index i) { return weight ? g[i] * weight[i] : g[i]; };
    real shift = center ? row_reduce<Sum<real>>(n, weighted) / n : 0;
    real slope = row_reduce<Sum<real>>(n, [&](Index i) { return weighted(i) * unit(i); }) / n;
    each_in_row(n, [&](Index i) {
        real own = pk_fma(-unit(i), slope, weighted(i) - shift) * inverse;
        dx[i] = addend ? own + addend[row * n + i] : own;
    });
}

/* Each chunk of rows gives one row of `partials`. */
KERNEL norm_weight_grad_kernel(const Status *status, real *partials, const real *g, const real *x,
                               const real *stats, Index rows, Index n) {
    if (status->fault) return;
    Index chunk = blockIdx.x, first = pop_index(chunk, ceil_div(n, WARP)) * WARP;
    auto term = [&](Index row, Index i) {
        return g[row * n + i] * ((x[row * n + i] - stats[2 * row]) * stats[2 * row + 1]);
    };
    reduce_chunk_of_columns<Sum<real>>(chunk, rows, first, n, term,
                                       [&](Index i, real sum) { partials[chunk * n + i] = sum; });
}
