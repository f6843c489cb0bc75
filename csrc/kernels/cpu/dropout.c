#include "ranges.h"
#include "real.h"
#include "shared/dropout.h"

static void drop_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const int64_t *key = call->in[1].data;
    const pk_dropout d = pk_dropout_prepare(key[0], key[1], call->param[1].i, call->param[0].f);
    /* In pieces over which the index's upper half is constant, so that the loop is all 32-bit. */
    const int64_t piece = (int64_t)1 << 30;
    while (begin < end) {
        const real *x = (const real *)call->in[0].data + begin;
        real *y = (real *)call->out[0].data + begin;
        unsigned low = (unsigned)begin, high = (unsigned)(begin >> 32);
        int count = (int)imin(end - begin, piece - begin % piece);
        for (int i = 0; i < count; i++) y[i] = x[i] * pk_dropout_factor(d, low + i, high);
        begin += count;
    }
}

static pk_status dropout(const pk_call *call) {
    for_ranges(call->threads, pk_size(&call->in[0]), 16, 0.7, drop_range, call);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(dropout) = {dropout, NULL};
