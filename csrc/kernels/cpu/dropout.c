/* Dropout, and the random numbers that it draws. */
#include "ranges.h"
#include "shared/dropout.h"

/* How many of the elements [begin, end) share the upper half of begin's index, and fit an int. A
 * loop over those is all 32-bit, and so vectorises. */
static inline int run_length(int64_t begin, int64_t end) {
    const int64_t longest = (int64_t)1 << 30;
    return (int)imin(end - begin, longest - begin % longest);
}

static void dropout_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_dropout_args *args = context;
    const int64_t *key = args->key->data;
    const pk_dropout d = pk_dropout_prepare(key[0], key[1], args->stream, args->p);
    while (begin < end) {
        const element *x = (const element *)args->x->data + begin;
        element *y = (element *)args->y->data + begin;
        const unsigned low = (unsigned)begin, high = (unsigned)(begin >> 32);
        const int count = run_length(begin, end);
        for (int i = 0; i < count; i++)
            pk_store(y + i, pk_load(x + i) * pk_dropout_factor(d, low + i, high));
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
