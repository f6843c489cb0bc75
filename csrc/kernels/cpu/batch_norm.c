/* Batch norm's sums over (outer, channels, inner). A task takes one channel, in one fixed order. */
#include "rows.h"

/* Independent vectors of sums, which hide the latency of an addition. */
enum { ACCUMULATORS = 4 };

VEC_INLINE vec_f64 load_as_f64(const real *from) {
#if VEC_AVX512 && PK_REAL_BITS == 32
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif VEC_AVX2 && PK_REAL_BITS == 32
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
    double sum, product;
} sums;

static channel channel_of(const pk_tensor *x) {
    int64_t outer = x->shape[0], inner = x->shape[2];
    return (channel){outer, inner, x->shape[1] * inner, (double)outer * (double)inner};
}

/* The sums of a - a0, and of (a - a0) * (b - b0). They are in float64, so that one pass gives a
 * float32 variance with no loss to cancellation. */
VEC_INLINE sums sum_channel(channel c, const real *a, double a0, const real *b, double b0) {
    vec_f64 sum[ACCUMULATORS] = {0}, product[ACCUMULATORS] = {0};
    sums total = {0, 0};
    for (int64_t run = 0; run < c.outer; run++) {
        int64_t i = run * c.step, end = i + c.inner;
        for (; i + ACCUMULATORS * F64_LANES <= end; i += ACCUMULATORS * F64_LANES) {
            UNROLLED for (int k = 0; k < ACCUMULATORS; k++) {
                vec_f64 left = load_as_f64(a + i + k * F64_LANES) - a0;
                sum[k] += left;
                product[k] += left * (load_as_f64(b + i + k * F64_LANES) - b0);
            }
        }
        for (; i < end; i++) {
            total.sum += a[i] - a0;
            total.product += (a[i] - a0) * (b[i] - b0);
        }
    }
    UNROLLED for (int k = 0; k < ACCUMULATORS; k++) for (int lane = 0; lane < F64_LANES; lane++) {
        total.sum += sum[k][lane];
        total.product += product[k][lane];
    }
    return total;
}

static void channel_stats(void *context, int64_t index, int worker) {
    (void)worker;
    const pk_batch_stats_args *args = context;
    channel c = channel_of(args->x);
    const real *x = (const real *)args->x->data + index * c.inner;
    /* The sums are of x - x[0], so that a large mean cancels before anything is squared. */
    sums s = sum_channel(c, x, x[0], x, x[0]);
    double shift = s.sum / c.count, variance = s.product / c.count - shift * shift;
    ((real *)args->mean->data)[index] = (real)(x[0] + shift);
    ((real *)args->variance->data)[index] = (real)(variance < 0 ? 0 : variance);
}

static void channel_grad(void *context, int64_t index, int worker) {
    (void)worker;
    const pk_batch_norm_grad_args *args = context;
    channel c = channel_of(args->g);
    const real *g = (const real *)args->g->data + index * c.inner;
    const real *x = (const real *)args->x->data + index * c.inner;
    real mean = ((const real *)args->mean->data)[index];
    real rstd = ((const real *)args->rstd->data)[index];
    real scale = ((const real *)args->scale->data)[index];
    real *dx = args->dx->data, *dweight = args->dweight->data, *dbias = args->dbias->data;
    sums s = sum_channel(c, g, 0, x, mean);
    if (dweight) dweight[index] = (real)(s.product * rstd);
    if (dbias) dbias[index] = (real)s.sum;
    if (!dx) return;
    dx += index * c.inner;
    real mean_g = (real)(s.sum / c.count), slope = (real)(s.product * rstd * rstd / c.count);
    for (int64_t run = c.outer - 1; run >= 0; run--) { /* the last runs are still in cache */
#pragma omp simd
        for (int64_t i = run * c.step; i < run * c.step + c.inner; i++)
            dx[i] = (g[i] - mean_g - (x[i] - mean) * slope) * scale;
    }
}

static pk_status batch_stats(const pk_batch_stats_args *args) {
    int threads = pk_threads_for(args->threads, 0.25 * pk_size(args->x));
    pk_parallel(threads, args->x->shape[1], channel_stats, (void *)args);
    return PK_OK;
}

static pk_status batch_norm_grad(const pk_batch_norm_grad_args *args) {
    int threads = pk_threads_for(args->threads, 1.25 * pk_size(args->g));
    pk_parallel(threads, args->g->shape[1], channel_grad, (void *)args);
    return PK_OK;
}

PK_KERNEL(batch_stats, batch_stats)
PK_KERNEL(batch_norm_grad, batch_norm_grad)
