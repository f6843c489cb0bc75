/* The squared norm of a list of tensors. Each is cut into chunks of a fixed size, whose sums are
 * added in order, so the thread count changes no bit. */
#include "ranges.h"
#include "shared/casts.h"

#if PK_ONCE_PER_ISA
enum { CHUNK_LENGTH = 4096, ACCUMULATORS = 16 };

static int64_t chunks_in(const pk_tensor *t) {
    return ceil_div(pk_size(t), CHUNK_LENGTH);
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
    double sums[ACCUMULATORS] = {0}, total = 0;
    for (; n >= ACCUMULATORS; n -= ACCUMULATORS, at += ACCUMULATORS) {
#pragma GCC unroll 1
        for (int i = 0; i < ACCUMULATORS; i++) sums[i] += square_at(dtype, data, at + i);
    }
    for (int i = 0; i < n; i++) total += square_at(dtype, data, at + i);
    for (int i = 0; i < ACCUMULATORS; i++) total += sums[i];
    return total;
}

static double sum_chunk(const pk_tensor *t, int64_t chunk) {
    const int64_t at = chunk * CHUNK_LENGTH, n = imin(pk_size(t) - at, CHUNK_LENGTH);
#define IF_DTYPE(id, name, storage, is_float, ...)                                                 \
    if (is_float && t->dtype == id) return sum_chunk_as(id, t->data, at, n);
    PK_DTYPES(IF_DTYPE)
#undef IF_DTYPE
    return PK_NAN; /* the kernel table lets only floats through */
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
