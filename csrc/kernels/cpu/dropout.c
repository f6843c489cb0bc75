/* Dropout, and the random numbers that it draws. */
#include "ranges.h"
#include "vec_floats.h"
#include "shared/dropout.h"

/* How many of the elements [begin, end) share the upper half of begin's index, and fit an int. A
 * loop over those is all 32-bit, and so vectorises. */
static inline int run_length(int64_t begin, int64_t end) {
    const int64_t longest = (int64_t)1 << 30;
    return (int)imin(end - begin, longest - begin % longest);
}

/* Both dtypes are constants here, so that the loop vectorises. */
PK_INLINE void drop_run(pk_dropout d, pk_floats y, pk_floats x, int64_t begin, int count) {
    const unsigned low = (unsigned)begin, high = (unsigned)(begin >> 32);
    y = pk_floats_from(y, begin), x = pk_floats_from(x, begin);
    for (int i = 0; i < count; i++)
        pk_set(y, i, pk_get(x, i) * pk_dropout_factor(d, low + i, high));
}

PK_INLINE void drop_run_to(pk_dropout d, pk_floats y, pk_floats x, int64_t begin, int count) {
    if (pk_is_narrow(x))
        drop_run(d, y, (pk_floats){x.data, PK_BF16}, begin, count);
    else
        drop_run(d, y, reals_at(x.data), begin, count);
}

static void dropout_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_dropout_args *args = context;
    const int64_t *key = args->key->data;
    const pk_dropout d = pk_dropout_prepare(key[0], key[1], args->stream, args->p);
    const pk_floats y = floats_of(args->y), x = floats_of(args->x);
    while (begin < end) {
        const int count = run_length(begin, end);
        if (pk_is_narrow(y))
            drop_run_to(d, (pk_floats){y.data, PK_BF16}, x, begin, count);
        else
            drop_run_to(d, reals_at(y.data), x, begin, count);
        begin += count;
    }
}

static pk_status dropout(const pk_dropout_args *args) {
    for_ranges(args->threads, pk_size(args->x), 16, 0.7, dropout_range, args);
    return PK_OK;
}

PK_KERNEL(dropout, dropout)

#if PK_ONCE_PER_ISA
static void random_bits_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_random_bits_args *args = context;
    const int64_t *key = args->key->data;
    const pk_random random = pk_random_prepare(key[0], key[1], args->stream);
    while (begin < end) {
        int64_t *out = (int64_t *)args->out->data + begin;
        const unsigned low = (unsigned)begin, high = (unsigned)(begin >> 32);
        const int count = run_length(begin, end);
        for (int i = 0; i < count; i++) out[i] = pk_random_draw(random, low + i, high);
        begin += count;
    }
}

static pk_status random_bits(const pk_random_bits_args *args) {
    for_ranges(args->threads, pk_size(args->out), 16, 0.7, random_bits_range, args);
    return PK_OK;
}

PK_INT64_KERNEL(random_bits, random_bits)
#endif
