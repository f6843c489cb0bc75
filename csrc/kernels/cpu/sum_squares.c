/* Each tensor is cut into fixed chunks, whose sums are added in order. */
#include "ranges.h"
#include "real.h"

enum { CHUNK = 4096, SUMS = 16 };

static int64_t chunks_in(const pk_tensor *t) {
    return ceil_div(pk_size(t), CHUNK);
}

static int64_t all_chunks(const pk_call *call) {
    int64_t chunks = 0;
    for (int i = 0; i < call->n_in; i++) chunks += chunks_in(&call->in[i]);
    return chunks;
}

/* In float64, where the square of a float32 is exact and cannot overflow. */
#define DEFINE_SQUARES(name, type)                                                                 \
    static double name(const type *x, int64_t n) {                                                 \
        double sums[SUMS] = {0}, total = 0;                                                        \
        for (; n >= SUMS; n -= SUMS, x += SUMS)                                                    \
            _Pragma("GCC unroll 1") for (int i = 0; i < SUMS; i++) sums[i] += (double)x[i] * x[i]; \
        for (int i = 0; i < n; i++) total += (double)x[i] * x[i];                                  \
        for (int i = 0; i < SUMS; i++) total += sums[i];                                           \
        return total;                                                                              \
    }
DEFINE_SQUARES(float_squares, float)
DEFINE_SQUARES(double_squares, double)

static void square_chunks(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    double *sum = (double *)call->scratch + begin;
    int64_t first, last;
    for (const pk_tensor *t = call->in; end > 0; t++) {
        if (!take_overlap(chunks_in(t), &begin, &end, &first, &last)) continue;
        for (int64_t at = first * CHUNK; at < last * CHUNK; at += CHUNK) {
            int64_t n = imin(pk_size(t) - at, CHUNK);
            *sum++ = t->dtype == PK_F32 ? float_squares((const float *)t->data + at, n)
                                        : double_squares((const double *)t->data + at, n);
        }
    }
}

static pk_status sum_squares(const pk_call *call) {
    int64_t chunks = all_chunks(call);
    double cycles = chunks ? 0.4 * total_size(call->in, call->n_in) / chunks : 0, total = 0;
    for_ranges(call->threads, chunks, 1, cycles, square_chunks, call);
    for (int64_t i = 0; i < chunks; i++) total += ((const double *)call->scratch)[i];
    *(double *)call->out[0].data = total;
    return PK_OK;
}

static size_t sum_squares_scratch(const pk_call *call) {
    return all_chunks(call) * sizeof(double);
}

const pk_kernel PK_SYMBOL(sum_squares) = {sum_squares, sum_squares_scratch};
