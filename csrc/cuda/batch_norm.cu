/* Batch norm over x (outer, channels, inner). A channel's elements are added by chunks, as one row
 * in which each run of `inner` is padded to a multiple of PK_SUM_LANES. */
#include "reductions.cuh"
#include "row_scalars.h"

/* A channel has two sums: of g, and of g * (x - mean). With no g, the channel's first element
 * stands for the mean, and x less that element for g. */
struct Batch {
    Index outer, channels, inner;
    pk_floats g, x;
    const real *mean;

    DEVICE Index count() const { return outer * inner; }
    DEVICE Index padded() const { return round_up(inner, PK_SUM_LANES); }
    DEVICE Index terms() const { return outer * padded(); }
    DEVICE Index chunks() const { return ceil_div(terms(), PK_SUM_CHUNK); }
};

struct Sums {
    double sum, product;
};

constexpr Index NO_G = -1;

/* This thread's lane of a chunk, where x has the dtype X and g has G. The order of the sum leaves
 * work for few threads, so each has several loads in flight. */
template <Index X, Index G> DEVICE Sums sums_of_lane(const Batch &b, Index channel, Index chunk) {
    constexpr int AHEAD = 16, LANES = PK_SUM_LANES, STEPS = PK_SUM_CHUNK / LANES;
    const double shift = G == NO_G ? pk_get(b.x, channel * b.inner) : b.mean[channel];
    const int lane = threadIdx.x % LANES;
    Index sample = chunk * PK_SUM_CHUNK;
    const Index within = pop_index(sample, b.padded());
    Index at = (sample * b.channels + channel) * b.inner + within + lane;
    /* A step takes one term for each lane. Only the last step of a sample can meet padding. */
    const int per_sample = imin(b.padded() / LANES, STEPS + 1);
    const int padding = b.padded() - LANES + lane >= b.inner;
    int in_sample = imin((b.padded() - within) / LANES, STEPS + 1);
    const Index gap = b.channels * b.inner - b.padded();

    Sums s = {0, 0};
    real x[AHEAD], g[AHEAD];
    auto load = [&](int i, int ahead) {
        x[i] = pk_get(pk_floats_from({b.x.data, X}, at), ahead);
        if (G != NO_G) g[i] = pk_get(pk_floats_from({b.g.data, G}, at), ahead);
    };
    auto advance = [&](int steps) {
        at += steps * LANES, in_sample -= steps;
        if (in_sample == 0) at += gap, in_sample = per_sample;
    };
    auto add = [&](int i) {
        const double centered = x[i] - shift, factor = G == NO_G ? centered : g[i];
        s.sum += factor, s.product += factor * centered;
    };
    for (int left = imin(b.terms() / LANES - chunk * STEPS, STEPS); left > 0; left -= AHEAD) {
        if (in_sample - padding >= AHEAD) {
            PK_UNROLL
            for (int i = 0; i < AHEAD; i++) load(i, i * LANES);
            PK_UNROLL
            for (int i = 0; i < AHEAD; i++) add(i);
            advance(AHEAD);
            continue;
        }
        unsigned loaded = 0;
        PK_UNROLL
        for (int i = 0; i < AHEAD; i++, advance(1))
            if (i < left && in_sample > padding) load(i, 0), loaded |= 1 << i;
        PK_UNROLL
        for (int i = 0; i < AHEAD; i++)
            if (loaded >> i & 1) add(i);
    }
    return s;
}

template <Index G> DEVICE Sums sums_for_any_x(const Batch &b, Index channel, Index chunk) {
    return pk_is_narrow(b.x) ? sums_of_lane<PK_BF16, G>(b, channel, chunk)
                             : sums_of_lane<PK_REAL, G>(b, channel, chunk);
}

/* Each run of PK_SUM_LANES threads sums a chunk of its own, which may lie past the end. */
DEVICE Sums sums_of_chunk(const Batch &b, Index channel, Index chunk, bool has_g) {
    const Sums s = chunk >= b.chunks() ? Sums{0, 0}
                   : !has_g            ? sums_for_any_x<NO_G>(b, channel, chunk)
                   : pk_is_narrow(b.g) ? sums_for_any_x<PK_BF16>(b, channel, chunk)
                                       : sums_for_any_x<PK_REAL>(b, channel, chunk);
    return {warp_reduce<Sum<double>>(s.sum, PK_SUM_LANES),
            warp_reduce<Sum<double>>(s.product, PK_SUM_LANES)};
}

/* Into sums (chunks, channels). */
KERNEL batch_chunk_sums_kernel(const Status *status, Sums *sums, BY_VALUE Batch b) {
    if (status->fault) return;
    Index chunk = grid_thread() / PK_SUM_LANES;
    const Index channel = pop_index(chunk, b.channels);
    const Sums s = sums_of_chunk(b, channel, chunk, b.g.data != nullptr);
    if (chunk < b.chunks() && threadIdx.x % PK_SUM_LANES == 0)
        sums[chunk * b.channels + channel] = s;
}

/* A block adds the chunks of its channel, and the first thread gets the result. It sums each chunk
 * too, unless an earlier grid has put those in `sums`. */
DEVICE Sums sums_of_channel(const Sums *sums, const Batch &b, bool has_g) {
    __shared__ Sums of_chunk[THREADS];
    const Index channel = blockIdx.x;
    const int lanes = sums ? 1 : PK_SUM_LANES, own = threadIdx.x / lanes;
    const int at_once = blockDim.x / lanes;
    Sums total = {0, 0};
    for (Index first = 0; first < b.chunks(); first += at_once) {
        const int count = imin(b.chunks() - first, at_once);
        Sums s = {0, 0};
        if (!sums)
            s = sums_of_chunk(b, channel, first + own, has_g);
        else if (own < count)
            s = sums[(first + own) * b.channels + channel];
        __syncthreads();
        if (threadIdx.x % lanes == 0) of_chunk[own] = s;
        __syncthreads();
        for (int i = 0; threadIdx.x == 0 && i < count; i++)
            total.sum += of_chunk[i].sum, total.product += of_chunk[i].product;
    }
    return total;
}

KERNEL batch_stats_kernel(const Status *status, real *mean, real *variance, const Sums *sums,
                          BY_VALUE Batch b) {
    if (status->fault) return;
    const Sums s = sums_of_channel(sums, b, false);
    if (threadIdx.x) return;
    const Index channel = blockIdx.x;
    pk_batch_stats(mean + channel, variance + channel, pk_get(b.x, channel * b.inner), s.sum,
                   s.product, b.count());
}

KERNEL batch_slopes_kernel(const Status *status, pk_norm_slopes *slopes, real *dweight, real *dbias,
                           const real *rstd, const Sums *sums, BY_VALUE Batch b) {
    if (status->fault) return;
    const Sums s = sums_of_channel(sums, b, true);
    if (threadIdx.x) return;
    const Index channel = blockIdx.x;
    if (dweight) dweight[channel] = (real)(s.product * rstd[channel]);
    if (dbias) dbias[channel] = (real)s.sum;
    slopes[channel] = pk_batch_norm_slopes(s.sum, s.product, b.count(), rstd[channel]);
}

/* A thread's elements lie THREADS apart, and it steps from the channel of one to that of the next.
 * It loads them all before it stores any, since dx may be g. */
KERNEL batch_norm_grad_kernel(const Status *status, pk_floats dx, const pk_norm_slopes *slopes,
                              const real *scale, BY_VALUE Batch b) {
    if (status->fault) return;
    const Index first = (Index)blockIdx.x * THREADS * BATCH_NORM_PER_THREAD + threadIdx.x;
    const Index left = b.count() * b.channels - first;
    Index run = first, runs_on = THREADS;
    Index within = pop_index(run, b.inner), channel = run % b.channels;
    const Index within_step = pop_index(runs_on, b.inner), channel_step = runs_on % b.channels;
    real results[BATCH_NORM_PER_THREAD];
    PK_UNROLL
    for (int i = 0; i < BATCH_NORM_PER_THREAD; i++) {
        const Index at = i * THREADS < left ? first + i * THREADS : 0;
        const real centered = pk_get(b.x, at) - b.mean[channel];
        results[i] = pk_batch_norm_dx(pk_get(b.g, at), centered, slopes[channel], scale[channel]);
        within += within_step, channel += channel_step;
        if (within >= b.inner) within -= b.inner, channel++;
        if (channel >= b.channels) channel -= b.channels;
    }
    PK_UNROLL
    for (int i = 0; i < BATCH_NORM_PER_THREAD; i++)
        if (i * THREADS < left) pk_set(dx, first + i * THREADS, results[i]);
}
