/* Batch norm's sums over (outer, channels, inner). A task takes one channel, in one fixed order. */
#include "rows.h"

/* Sums are in float64, so that one pass gives a float32 variance with no loss to cancellation. */
enum { CHAINS = 4 };

VEC_INLINE vec_f64 load_as_f64(const real *from) {
#if VEC_BYTES == 64 && PK_REAL_BITS == 32
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif VEC_BYTES == 32 && PK_REAL_BITS == 32
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
    vec_f64 v = {0};
    UNROLLED for (int i = 0; i < F64_LANES; i++) v[i] = from[i];
    return v;
#endif
}

typedef struct {
    int64_t outer, inner, step; /* a channel is `outer` runs of `inner`, which are `step` apart */
    double count;
} channel;

typedef struct {
    double first, product;
} sums;

static channel channel_of(const pk_tensor *x) {
    int64_t outer = x->shape[0], inner = x->shape[2];
    return (channel){outer, inner, x->shape[1] * inner, (double)outer * (double)inner};
}

/* The sums of a - a0, and of (a - a0) * (b - b0). */
VEC_INLINE sums sum_channel(channel c, const real *a, double a0, const real *b, double b0) {
    vec_f64 first[CHAINS] = {0}, product[CHAINS] = {0};
    sums total = {0, 0};
    for (int64_t run = 0; run < c.outer; run++) {
        int64_t i = run * c.step, end = i + c.inner;
        for (; i + CHAINS * F64_LANES <= end; i += CHAINS * F64_LANES) {
            UNROLLED for (int k = 0; k < CHAINS; k++) {
                vec_f64 left = load_as_f64(a + i + k * F64_LANES) - a0;
                first[k] += left;
                product[k] += left * (load_as_f64(b + i + k * F64_LANES) - b0);
            }
        }
        for (; i < end; i++) {
            total.first += a[i] - a0;
            total.product += (a[i] - a0) * (b[i] - b0);
        }
    }
    UNROLLED for (int k = 0; k < CHAINS; k++) for (int lane = 0; lane < F64_LANES; lane++) {
        total.first += first[k][lane];
        total.product += product[k][lane];
    }
    return total;
}

static void channel_stats(void *context, int64_t index, int worker) {
    (void)worker;
    const pk_call *call = context;
    channel c = channel_of(call->in);
    const real *x = (const real *)call->in[0].data + index * c.inner;
    /* About the first element: a large mean then cancels before anything is squared. */
    sums s = sum_channel(c, x, x[0], x, x[0]);
    double shift = s.first / c.count, variance = s.product / c.count - shift * shift;
    ((real *)call->out[0].data)[index] = (real)(x[0] + shift);
    ((real *)call->out[1].data)[index] = (real)(variance < 0 ? 0 : variance);
}

static void channel_grad(void *context, int64_t index, int worker) {
    (void)worker;
    const pk_call *call = context;
    channel c = channel_of(call->in);
    const real *g = (const real *)call->in[0].data + index * c.inner;
    const real *x = (const real *)call->in[1].data + index * c.inner;
    real mean = ((const real *)call->in[2].data)[index];
    real rstd = ((const real *)call->in[3].data)[index];
    real scale = ((const real *)call->in[4].data)[index];
    real *dx = call->out[0].data, *dweight = call->out[1].data, *dbias = call->out[2].data;
    sums s = sum_channel(c, g, 0, x, mean);
    if (dweight) dweight[index] = (real)(s.product * rstd);
    if (dbias) dbias[index] = (real)s.first;
    if (!dx) return;
    dx += index * c.inner;
    real level = (real)(s.first / c.count), slope = (real)(s.product * rstd * rstd / c.count);
    for (int64_t run = c.outer - 1; run >= 0; run--) { /* the last runs are still in cache */
#pragma omp simd
        for (int64_t i = run * c.step; i < run * c.step + c.inner; i++)
            dx[i] = (g[i] - level - (x[i] - mean) * slope) * scale;
    }
}

static pk_status each_channel(const pk_call *call, pk_task *task) {
    int threads = pk_threads_for(call->threads, (double)pk_size(call->in) * call->n_in / 4);
    pk_parallel(threads, call->in[0].shape[1], task, (void *)call);
    return PK_OK;
}

static pk_status batch_stats(const pk_call *call) {
    return each_channel(call, channel_stats);
}

static pk_status batch_norm_grad(const pk_call *call) {
    return each_channel(call, channel_grad);
}

const pk_kernel PK_SYMBOL(batch_stats) = {batch_stats, NULL};
const pk_kernel PK_SYMBOL(batch_norm_grad) = {batch_norm_grad, NULL};
