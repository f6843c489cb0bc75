/* Batch norm over x (outer, channels, inner). Sums run down the outer axis first, where
 * neighbouring threads read neighbours whatever `inner` is; reduce.cu finishes them. */
#include "reductions.cuh"

/* Into partials (chunks, channels * inner): the sums of g z, or with no g, of (x - mean)^2. */
KERNEL batch_products_kernel(const Status *status, real *partials, const real *g, const real *x,
                             const real *mean, const real *rstd, Index outer, Index channels,
                             Index inner) {
    if (status->fault) return;
    const Index columns = channels * inner;
    Index chunk = blockIdx.x, first = pop_index(chunk, ceil_div(columns, WARP)) * WARP;
    const Index channel = imin(first + lane_id(), columns - 1) / inner;
    auto term = [&](Index row, Index column) {
        Index i = row * columns + column;
        real centred = x[i] - mean[channel];
        return g ? g[i] * (centred * rstd[channel]) : centred * centred;
    };
    auto store = [&](Index column, real sum) { partials[chunk * columns + column] = sum; };
    reduce_chunk_of_columns<Sum<real>>(chunk, outer, first, columns, term, store);
}

KERNEL batch_norm_grad_kernel(const Status *status, real *dx, const real *dweight,
                              const real *dbias, const real *g, const real *x, const real *mean,
                              const real *rstd, const real *scale, Index outer, Index channels,
                              Index inner) {
    if (status->fault) return;
    const Index i = grid_thread(), channel = i / inner % channels;
    if (i >= outer * channels * inner) return;
    real z = (x[i] - mean[channel]) * rstd[channel];
    dx[i] = (g[i] - pk_fma(z, dweight[channel], dbias[channel]) / (outer * inner)) * scale[channel];
}
