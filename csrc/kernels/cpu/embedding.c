#include <string.h>

#include "ranges.h"
#include "real.h"

static bool ids_fit(const pk_call *call, int64_t limit) {
    const int64_t *ids = call->in[0].data;
    for (int64_t i = 0; i < call->in[0].shape[0]; i++)
        if (ids[i] < 0 || ids[i] >= limit) {
            *call->fault = (pk_fault){ids[i], limit};
            return false;
        }
    return true;
}

static void copy_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const int64_t *ids = call->in[0].data, width = call->in[1].shape[1];
    const real *table = call->in[1].data;
    real *out = call->out[0].data;
    for (int64_t i = begin; i < end; i++)
        memcpy(out + i * width, table + ids[i] * width, width * sizeof(real));
}

static pk_status embedding(const pk_call *call) {
    const int64_t *shape = call->in[1].shape;
    if (!ids_fit(call, shape[0])) return PK_BAD_INDEX;
    for_ranges(call->threads, call->in[0].shape[0], 1, 10 + 0.25 * shape[1], copy_rows, call);
    return PK_OK;
}

/* Threads share out the columns, so repeated ids add in order and with no race. */
static void add_columns(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const int64_t *ids = call->in[0].data, width = call->out[0].shape[1];
    for (int64_t i = 0; i < call->in[0].shape[0]; i++) {
        real *restrict row = (real *)call->out[0].data + ids[i] * width;
        const real *restrict g = (const real *)call->in[1].data + i * width;
        for (int64_t column = begin; column < end; column++) row[column] += g[column];
    }
}

static pk_status embedding_grad(const pk_call *call) {
    const int64_t *shape = call->out[0].shape;
    if (!ids_fit(call, shape[0])) return PK_BAD_INDEX;
    for_ranges(call->threads, shape[1], 128, 0.3 * call->in[0].shape[0], add_columns, call);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(embedding) = {embedding, NULL};
const pk_kernel PK_SYMBOL(embedding_grad) = {embedding_grad, NULL};
