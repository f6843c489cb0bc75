#include "kernel_args.h"
#include "ranges.h"
#include "real.h"
#include "shared/dropout.h"

static void draw_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_random_bits_args *a = context;
    const int64_t *key = a->key->data;
    const pk_dropout d = pk_dropout_prepare(key[0], key[1], a->stream, 0);
    int64_t *out = a->out->data;
    for (int64_t i = begin; i < end; i++)
        out[i] = pk_random_bits(d, (unsigned)i, (unsigned)(i >> 32));
}

static pk_status random_bits(const pk_random_bits_args *a) {
    for_ranges(a->threads, pk_size(a->out), 16, 1, draw_range, a);
    return PK_OK;
}

PK_KERNEL(random_bits, random_bits)
