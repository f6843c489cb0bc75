/* The squared norm of a list of tensors. Each is summed by chunks, and threads take whole chunks.
 */
#include "row_sums.h"
#include "shared/casts.h"

#if PK_ONCE_PER_ISA
static int64_t chunks_in(const pk_tensor *t) {
    return ceil_div(pk_size(t), PK_SUM_CHUNK);
}

static int64_t total_chunks(pk_tensors tensors) {
    int64_t chunks = 0;
    for (int i = 0; i < tensors.count; i++) chunks += chunks_in(pk_at(tensors, i));
    return chunks;
}

/* In float64, where the square of a float32 is exact and cannot overflow. */
PK_INLINE double square_at(int dtype, const void *data, int64_t i) {
    double value;
    pk_cast(PK_F64, &value, 0, dtype, data, i);
    return value * value;
}

/* `dtype` is a constant. */
PK_INLINE double sum_chunk_as(int dtype, const void *data, int64_t at, int64_t n) {
    double lanes[PK_SUM_LANES] = {0};
    for (; n >= PK_SUM_LANES; n -= PK_SUM_LANES, at += PK_SUM_LANES) {
#pragma GCC unroll 1
        for (int i = 0; i < PK_SUM_LANES; i++) lanes[i] += square_at(dtype, data, at + i);
    }
    for (int i = 0; i < n; i++) lanes[i] += square_at(dtype, data, at + i);
    row_sum sum;
    memcpy(&sum, lanes, sizeof sum);
    return row_total(sum);
}

static double sum_chunk(const pk_tensor *t, int64_t chunk) {
    const int64_t at = chunk * PK_SUM_CHUNK, n = imin(pk_size(t) - at, PK_SUM_CHUNK);
    if (t->dtype == PK_F64) return sum_chunk_as(PK_F64, t->data, at, n);
    if (t->dtype == PK_F32) return sum_chunk_as(PK_F32, t->data, at, n);
    float wide[PK_SUM_CHUNK]; /* the compiler vectorises two conversions badly in one loop */
    for (int64_t i = 0; i < n; i++)
        wide[i] = pk_from_bfloat16(((const pk_bfloat16 *)t->data)[at + i]);
    return sum_chunk_as(PK_F32, wide, 0, n);
}

static void sum_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_sum_squares_args *args = context;
    double *sum = (double *)args->scratch + begin;
    int64_t first, last;
    for (int i = 0; end > 0; i++) {
        const pk_tensor *t = pk_at(args->tensors, i);
        if (!take_overlap(chunks_in(t), &begin, &end, &first, &last)) continue;
        for (int64_t chunk = first; chunk < last; chunk++) *sum++ = sum_chunk(t, chunk);
    }
}

static pk_status sum_squares(const pk_sum_squares_args *args) {
    int64_t chunks = total_chunks(args->tensors);
    double cycles = chunks ? 0.4 * total_size(args->tensors) / chunks : 0, total = 0;
    for_ranges(args->threads, chunks, 1, cycles, sum_chunks, args);
    for (int64_t i = 0; i < chunks; i++) total += ((const double *)args->scratch)[i];
    *(double *)args->total->data = total;
    return PK_OK;
}

static size_t sum_squares_scratch(const pk_sum_squares_args *args) {
    return total_chunks(args->tensors) * sizeof(double);
}

PK_KERNEL_WITH_SCRATCH(sum_squares, sum_squares, sum_squares_scratch)
#endif
