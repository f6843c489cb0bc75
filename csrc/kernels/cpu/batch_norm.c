/* Batch norm's sums over (outer, channels, inner). A channel is added by chunks, as one row in
 * which each run of `inner` is padded to a multiple of PK_SUM_LANES. Threads share out the chunks
 * by sample and then by channel, so each reads one stretch of memory, as in the kernels around this
 * one. */
#include "prefetch.h"
#include "row_sums.h"
#include "scratch.h"
#include "storage.h"

typedef struct {
    double sum, product;
} sums;

typedef struct {
    const void *args;
    int64_t outer, channels, inner, chunks; /* `chunks` are in each channel */
    sums *partial;                          /* (chunks, channels) */
    pk_norm_slopes *slopes;                 /* (channels,) */
    size_t scratch_bytes;
} batch_job;

static batch_job job_of(const void *args, const pk_tensor *x, void *scratch) {
    batch_job job = {args, x->shape[0], x->shape[1], .inner = x->shape[2]};
    scratch_allocator s = {.base = scratch};
    job.chunks = ceil_div(job.outer * round_up(job.inner, PK_SUM_LANES), PK_SUM_CHUNK);
    job.partial = scratch_alloc(&s, job.chunks * job.channels, sizeof(sums));
    job.slopes = scratch_alloc(&s, job.channels, sizeof(pk_norm_slopes));
    job.scratch_bytes = s.used;
    return job;
}

/* vec_widen of the `lanes` elements from `at` on. */
PK_INLINE vec_f64 wide_at(pk_floats x, int64_t at, int piece, int lanes) {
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
PK_INLINE void add_terms(chunk_sums *it, int64_t offset, int count) {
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

/* One chunk of the channel at which a and x begin. It prefetches that of the next channel. */
PK_INLINE sums sum_chunk(const batch_job *job, int64_t chunk, pk_floats a, pk_floats x,
                         double shift, bool squares) {
    const int64_t inner = job->inner, step = job->channels * inner,
                  padded = round_up(inner, PK_SUM_LANES);
    int64_t run = chunk * PK_SUM_CHUNK / padded, i = chunk * PK_SUM_CHUNK % padded;
    chunk_sums it = {.a = a, .x = x, .shift = shift, .squares = squares};
    for (int64_t room = PK_SUM_CHUNK; room && run < job->outer; run++, i = 0) {
        const int64_t stop = imin(i + room, padded), whole = imin(stop, inner & -PK_SUM_LANES);
        room -= stop - i;
        for (; i < whole; i += PK_SUM_LANES) {
            prefetch_to_read(pk_floats_from(x, run * step + i + inner).data);
            if (!squares) prefetch_to_read(pk_floats_from(a, run * step + i + inner).data);
            add_terms(&it, run * step + i, PK_SUM_LANES);
        }
        if (i < stop) add_terms(&it, run * step + i, inner & (PK_SUM_LANES - 1));
    }
    return (sums){row_total(it.sum), row_total(it.product)};
}

/* sum_chunk for `count` channels from c on, where `inner` is 1. All lanes of such a sum but the
 * first stay empty, so here a lane holds a channel. */
PK_INLINE void sum_columns(const batch_job *job, int64_t chunk, int64_t c, int count, pk_floats a,
                           pk_floats x, vec shifts, bool squares) {
    enum { RUNS = PK_SUM_CHUNK / PK_SUM_LANES };
    vec_f64 sum[F64_PER_VEC] = {0}, product[F64_PER_VEC] = {0};
    for (int64_t run = chunk * RUNS; run < imin((chunk + 1) * RUNS, job->outer); run++) {
        const int64_t at = run * job->channels + c;
        UNROLLED for (int k = 0; k < F64_PER_VEC; k++) {
            const vec_f64 right = wide_at(x, at, k, count) - vec_widen(shifts, k);
            const vec_f64 left = squares ? right : wide_at(a, at, k, count);
            sum[k] += left, product[k] += left * right;
        }
    }
    sums *partial = job->partial + chunk * job->channels + c;
    for (int i = 0; i < count; i++)
        partial[i] =
            (sums){sum[i / F64_LANES][i % F64_LANES], product[i / F64_LANES][i % F64_LANES]};
}

/* A range of the partial sums. A channel's shift is its mean or, with `squares`, its first
 * element. */
PK_INLINE void sum_chunks_as(storage stored, const batch_job *job, int64_t begin, int64_t end,
                             const pk_tensor *a, const pk_tensor *x, const real *means,
                             bool squares) {
    for (int64_t item = begin, count = 1; item < end; item += count) {
        const int64_t chunk = item / job->channels, c = item % job->channels;
        const pk_floats own_x = elements_of(stored, x, c * job->inner);
        if (job->inner != 1) {
            job->partial[item] = sum_chunk(job, chunk, elements_of(stored, a, c * job->inner),
                                           own_x, squares ? pk_get(own_x, 0) : means[c], squares);
            continue;
        }
        count = imin(LANES, imin(job->channels - c, end - item));
        const vec shifts =
            squares ? vec_get(own_x, 0, (int)count) : vec_load_n(means + c, (int)count);
        sum_columns(job, chunk, c, (int)count, operand(stored, a), operand(stored, x), shifts,
                    squares);
    }
}

static sums channel_total(const batch_job *job, int64_t channel) {
    sums total = {0, 0};
    for (int64_t chunk = 0; chunk < job->chunks; chunk++) {
        const sums *s = &job->partial[chunk * job->channels + channel];
        total.sum += s->sum, total.product += s->product;
    }
    return total;
}

/* Runs `sum_chunks`, which costs `cycles` for each element, and then `finish_channels`. */
static void sum_channels(const batch_job *job, int threads, double cycles, range_task *sum_chunks,
                         range_task *finish_channels) {
    const double chunk_cycles = 30 + cycles * job->outer * job->inner / imax(job->chunks, 1);
    for_ranges(threads, job->chunks * job->channels, 1, chunk_cycles, sum_chunks, job);
    for_ranges(threads, job->channels, 4, 20 + 4.0 * job->chunks, finish_channels, job);
}

static void stats_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch_job *job = context;
    const pk_batch_stats_args *args = job->args;
    pk_is_narrow(floats_of(args->x))
        ? sum_chunks_as(ALL_NARROW, job, begin, end, args->x, args->x, NULL, true)
        : sum_chunks_as(ALL_REAL, job, begin, end, args->x, args->x, NULL, true);
}

static void finish_stats(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch_job *job = context;
    const pk_batch_stats_args *args = job->args;
    for (int64_t c = begin; c < end; c++) {
        const sums s = channel_total(job, c);
        pk_batch_stats((real *)args->mean->data + c, (real *)args->variance->data + c,
                       pk_get(floats_of(args->x), c * job->inner), s.sum, s.product,
                       job->outer * job->inner);
    }
}

static pk_status batch_stats(const pk_batch_stats_args *args) {
    const batch_job job = job_of(args, args->x, args->scratch);
    sum_channels(&job, args->threads, 0.4, stats_chunks, finish_stats);
    return PK_OK;
}

static size_t batch_stats_scratch(const pk_batch_stats_args *args) {
    return job_of(args, args->x, NULL).scratch_bytes;
}

static real at_channel(const pk_tensor *vector, int64_t channel) {
    return ((const real *)vector->data)[channel];
}

static void grad_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch_job *job = context;
    const pk_batch_norm_grad_args *args = job->args;
    const storage stored = STORAGE_OF(args->g, args->x);
    WITH_STORAGE(stored, sum_chunks_as, job, begin, end, args->g, args->x, args->mean->data, false);
}

static void finish_grads(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch_job *job = context;
    const pk_batch_norm_grad_args *args = job->args;
    real *dweight = args->dweight->data, *dbias = args->dbias->data;
    for (int64_t c = begin; c < end; c++) {
        const sums s = channel_total(job, c);
        const real rstd = at_channel(args->rstd, c);
        if (dweight) dweight[c] = (real)(s.product * rstd);
        if (dbias) dbias[c] = (real)s.sum;
        job->slopes[c] = pk_batch_norm_slopes(s.sum, s.product, job->outer * job->inner, rstd);
    }
}

PK_INLINE void store_dx(pk_floats dx, pk_floats g, pk_floats x, int64_t i, real mean,
                        const pk_norm_slopes *slopes, real scale) {
    /* It is copied field by field, since clang does not vectorise the load of a struct. */
    const pk_norm_slopes own = {slopes->shift, slopes->slope};
    pk_set(dx, i, pk_batch_norm_dx(pk_get(g, i), pk_get(x, i) - mean, own, scale));
}

/* dx for a range of elements. A run is those of one sample and channel or, where that is one
 * element, of one sample. */
PK_INLINE void input_grad_as(storage stored, const batch_job *job, int64_t begin, int64_t end) {
    const pk_batch_norm_grad_args *args = job->args;
    const pk_floats g = operand(stored, args->g), x = operand(stored, args->x),
                    dx = operand(stored, args->dx);
    const real *mean = args->mean->data, *scale = args->scale->data;
    const pk_norm_slopes *slopes = job->slopes;
    const int64_t length = job->inner == 1 ? job->channels : job->inner;
    int64_t c = begin / length % job->channels;
    for (int64_t run = begin - begin % length; run < end; run += length) {
        const int64_t first = imax(run, begin), last = imin(run + length, end);
        if (job->inner == 1) {
#pragma omp simd
            for (int64_t i = first; i < last; i++)
                store_dx(dx, g, x, i, mean[i - run], &slopes[i - run], scale[i - run]);
            continue;
        }
        const real own_mean = mean[c], own_scale = scale[c];
        const pk_norm_slopes own_slopes = slopes[c];
#pragma omp simd
        for (int64_t i = first; i < last; i++)
            store_dx(dx, g, x, i, own_mean, &own_slopes, own_scale);
        if (++c == job->channels) c = 0;
    }
}

static void input_grad(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const batch_job *job = context;
    const pk_batch_norm_grad_args *args = job->args;
    WITH_STORAGE(STORAGE_OF(args->dx, args->g, args->x), input_grad_as, job, begin, end);
}

static pk_status batch_norm_grad(const pk_batch_norm_grad_args *args) {
    const batch_job job = job_of(args, args->g, args->scratch);
    sum_channels(&job, args->threads, 0.6, grad_chunks, finish_grads);
    if (args->dx->data)
        for_ranges(args->threads, pk_size(args->g), LINE_REALS, 0.6, input_grad, &job);
    return PK_OK;
}

static size_t batch_norm_grad_scratch(const pk_batch_norm_grad_args *args) {
    return job_of(args, args->g, NULL).scratch_bytes;
}

PK_KERNEL_WITH_SCRATCH(batch_stats, batch_stats, batch_stats_scratch)
PK_KERNEL_WITH_SCRATCH(batch_norm_grad, batch_norm_grad, batch_norm_grad_scratch)
