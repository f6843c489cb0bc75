/* Batch norm over x (outer, channels, inner). A channel's elements are added by chunks, as one row
 * in which each run of `inner` is padded to a multiple of PK_SUM_LANES. One launch sums each chunk,
 * and the next adds those sums. */
#include "row_scalars.h"
#include "sums.cuh"

struct Batch {
    Index outer, channels, inner;

    DEVICE Index count() const { return outer * inner; }
    DEVICE Index padded() const { return round_up(inner, PK_SUM_LANES); }
    DEVICE Index terms() const { return outer * padded(); }
};

struct Sums {
    double sum, product;
};

/* Into sums (chunks, channels): those of g and of g * (x - mean). With no g, the channel's first
 * element stands for the mean, and x less that element for g. */
KERNEL batch_chunk_sums_kernel(const Status *status, Sums *sums, pk_floats g, pk_floats x,
                               const real *mean, BY_VALUE Batch b) {
    if (status->fault) return;
    Index chunk = grid_thread() / PK_SUM_LANES;
    const Index channel = pop_index(chunk, b.channels), start = chunk * PK_SUM_CHUNK;
    const Index stop = imin(start + PK_SUM_CHUNK, b.terms());
    const double shift = g.data ? mean[channel] : pk_get(x, channel * b.inner);
    double product = 0;
    const double sum = sum_of_chunk<double>(start, stop, [&](double so_far, Index i) {
        const Index within = pop_index(i, b.padded()),
                    at = (i * b.channels + channel) * b.inner + within;
        if (within >= b.inner) return so_far;
        const double right = pk_get(x, at) - shift, left = g.data ? pk_get(g, at) : right;
        product += left * right;
        return so_far + left;
    });
    product = warp_reduce<Sum<double>>(product, PK_SUM_LANES);
    if (start < stop && threadIdx.x % PK_SUM_LANES == 0)
        sums[chunk * b.channels + channel] = {sum, product};
}

DEVICE Sums sums_of_channel(const Sums *sums, const Batch &b, Index channel) {
    Sums total = {0, 0};
    for (Index chunk = 0; chunk < ceil_div(b.terms(), PK_SUM_CHUNK); chunk++) {
        total.sum += sums[chunk * b.channels + channel].sum;
        total.product += sums[chunk * b.channels + channel].product;
    }
    return total;
}

KERNEL batch_stats_kernel(const Status *status, real *mean, real *variance, const Sums *sums,
                          pk_floats x, BY_VALUE Batch b) {
    const Index channel = grid_thread();
    if (status->fault || channel >= b.channels) return;
    const Sums s = sums_of_channel(sums, b, channel);
    pk_batch_stats(mean + channel, variance + channel, pk_get(x, channel * b.inner), s.sum,
                   s.product, b.count());
}

KERNEL batch_slopes_kernel(const Status *status, pk_norm_slopes *slopes, real *dweight, real *dbias,
                           const Sums *sums, const real *rstd, BY_VALUE Batch b) {
    const Index channel = grid_thread();
    if (status->fault || channel >= b.channels) return;
    const Sums s = sums_of_channel(sums, b, channel);
    if (dweight) dweight[channel] = (real)(s.product * rstd[channel]);
    if (dbias) dbias[channel] = (real)s.sum;
    slopes[channel] = pk_batch_norm_slopes(s.sum, s.product, b.count(), rstd[channel]);
}

KERNEL batch_norm_grad_kernel(const Status *status, pk_floats dx, pk_floats g, pk_floats x,
                              const real *mean, const pk_norm_slopes *slopes, const real *scale,
                              BY_VALUE Batch b) {
    const Index i = grid_thread(), channel = i / b.inner % b.channels;
    if (status->fault || i >= b.count() * b.channels) return;
    const real centered = pk_get(x, i) - mean[channel];
    pk_set(dx, i, pk_batch_norm_dx(pk_get(g, i), centered, slopes[channel], scale[channel]));
}
