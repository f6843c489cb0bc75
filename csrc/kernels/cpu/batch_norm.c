/* Batch norm's sums over (outer, channels, inner). A task takes one channel, and adds it by
 * chunks, as one row in which each run of `inner` is padded to a multiple of PK_SUM_LANES. */
#include "row_sums.h"
#include "storage.h"

typedef struct {
    int64_t outer, inner, step; /* a channel is `outer` runs of `inner`, which are `step` apart */
    int64_t count;
} channel;

typedef struct {
    double sum, product;
} sums;

static channel channel_of(const pk_tensor *x) {
    int64_t outer = x->shape[0], inner = x->shape[2];
    return (channel){outer, inner, x->shape[1] * inner, outer * inner};
}

/* vec_widen of the `lanes` elements from `at` on. */
VEC_INLINE vec_f64 wide_at(pk_floats x, int64_t at, int piece, int lanes) {
#if PK_REAL_BITS == 32 && (VEC_AVX512 || VEC_AVX2) /* a conversion from memory saves a shuffle */
    if (lanes == LANES && !pk_is_narrow(x)) {
        const float *from = (const float *)x.data + at + piece * F64_LANES;
#if VEC_AVX512
        return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#else
        return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
    }
#endif
    return vec_widen(vec_get(x, at, lanes), piece);
}

/* The sums of a and of a * (x - shift), where with `squares` a is x - shift itself. They are in
 * float64, so that one pass gives a float32 variance with no loss to cancellation. */
typedef struct {
    pk_floats a, x;
    double shift;
    bool squares;
    row_sum sum, product;
} chunk_sums;

/* Adds one term to each of the first `count` of a sum's lanes. */
VEC_INLINE void add_terms(chunk_sums *it, int64_t offset, int count) {
    typedef int64_t mask __attribute__((vector_size(VEC_BYTES)));
    mask numbers = {0};
    UNROLLED for (int i = 0; i < F64_LANES; i++) numbers[i] = i;
    UNROLLED for (int k = 0; k < F64_VECS_IN_SUM; k++) {
        if (k * F64_LANES >= count) continue;
        const int first = k / F64_PER_VEC * LANES, piece = k % F64_PER_VEC;
        const int lanes = (int)imin(count - first, LANES);
        vec_f64 right = wide_at(it->x, offset + first, piece, lanes) - it->shift;
        if (count < PK_SUM_LANES)
            right = (vec_f64)((mask)right & (numbers < count - k * F64_LANES));
        const vec_f64 left = it->squares ? right : wide_at(it->a, offset + first, piece, lanes);
        it->sum.vectors[k] += left;
        it->product.vectors[k] += left * right;
    }
}

/* sum_channel for runs of one element, which leave all lanes but the first empty. */
VEC_INLINE sums sum_column(channel c, pk_floats a, pk_floats x, double shift, bool squares) {
    enum { RUNS_IN_CHUNK = PK_SUM_CHUNK / PK_SUM_LANES };
    sums total = {0, 0};
    for (int64_t first = 0; first < c.outer; first += RUNS_IN_CHUNK) {
        double sum = 0, product = 0;
        for (int64_t run = first; run < imin(first + RUNS_IN_CHUNK, c.outer); run++) {
            const double right = pk_get(x, run * c.step) - shift;
            const double left = squares ? right : pk_get(a, run * c.step);
            sum += left, product += left * right;
        }
        total.sum += sum, total.product += product;
    }
    return total;
}

VEC_INLINE sums sum_channel(channel c, pk_floats a, pk_floats x, double shift, bool squares) {
    if (c.inner == 1) return sum_column(c, a, x, shift, squares);
    sums total = {0, 0};
    const int64_t padded = round_up(c.inner, PK_SUM_LANES);
    for (int64_t run = 0, i = 0; run < c.outer && c.inner;) {
        chunk_sums it = {.a = a, .x = x, .shift = shift, .squares = squares};
        for (int64_t room = PK_SUM_CHUNK; room && run < c.outer;) {
            const int64_t stop = imin(i + room, padded),
                          whole = imin(stop, c.inner & -PK_SUM_LANES);
            room -= stop - i;
            for (; i < whole; i += PK_SUM_LANES) add_terms(&it, run * c.step + i, PK_SUM_LANES);
            if (i < stop) add_terms(&it, run * c.step + i, c.inner & (PK_SUM_LANES - 1));
            if (stop == padded) run++, i = 0;
        }
        total.sum += row_total(it.sum), total.product += row_total(it.product);
    }
    return total;
}

VEC_INLINE void stats_as(storage stored, const pk_batch_stats_args *args, int64_t index) {
    const channel c = channel_of(args->x);
    const pk_floats x = elements_of(stored, args->x, index * c.inner);
    const real first = pk_get(x, 0);
    const sums s = sum_channel(c, x, x, first, true);
    pk_batch_stats((real *)args->mean->data + index, (real *)args->variance->data + index, first,
                   s.sum, s.product, c.count);
}

static void channel_stats(void *context, int64_t index, int worker) {
    (void)worker;
    const pk_batch_stats_args *args = context;
    if (pk_is_narrow(floats_of(args->x)))
        stats_as(ALL_NARROW, args, index);
    else
        stats_as(ALL_REAL, args, index);
}

VEC_INLINE void grad_as(storage stored, const pk_batch_norm_grad_args *args, int64_t index) {
    const channel c = channel_of(args->g);
    const pk_floats g = elements_of(stored, args->g, index * c.inner);
    const pk_floats x = elements_of(stored, args->x, index * c.inner);
    const real mean = ((const real *)args->mean->data)[index];
    const real rstd = ((const real *)args->rstd->data)[index];
    const real scale = ((const real *)args->scale->data)[index];
    real *dweight = args->dweight->data, *dbias = args->dbias->data;
    const sums s = sum_channel(c, g, x, mean, false);
    if (dweight) dweight[index] = (real)(s.product * rstd);
    if (dbias) dbias[index] = (real)s.sum;
    if (!args->dx->data) return;
    const pk_floats dx = elements_of(stored, args->dx, index * c.inner);
    const pk_norm_slopes slopes = pk_batch_norm_slopes(s.sum, s.product, c.count, rstd);
    for (int64_t run = c.outer - 1; run >= 0; run--) { /* the last runs are still in cache */
#pragma omp simd
        for (int64_t i = run * c.step; i < run * c.step + c.inner; i++)
            pk_set(dx, i, pk_batch_norm_dx(pk_get(g, i), pk_get(x, i) - mean, slopes, scale));
    }
}

static void channel_grad(void *context, int64_t index, int worker) {
    (void)worker;
    const pk_batch_norm_grad_args *args = context;
    WITH_STORAGE(STORAGE_OF(args->dx, args->g, args->x), grad_as, args, index);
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
