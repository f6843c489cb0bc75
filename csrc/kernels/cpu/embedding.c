/* Looks up rows of a table, and adds their gradients back to it. */
#include <string.h>

#include "ranges.h"

static bool check_ids(const pk_tensor *ids, int64_t limit, pk_fault *fault) {
    const int64_t *id = ids->data;
    for (int64_t i = 0; i < ids->shape[0]; i++)
        if (id[i] < 0 || id[i] >= limit) {
            *fault = (pk_fault){id[i], limit};
            return false;
        }
    return true;
}

static void copy_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_embedding_args *args = context;
    const int64_t *ids = args->ids->data, width = args->table->shape[1];
    const element *table = args->table->data;
    element *out = args->out->data;
    for (int64_t i = begin; i < end; i++)
        memcpy(out + i * width, table + ids[i] * width, width * sizeof(element));
}

static pk_status embedding(const pk_embedding_args *args) {
    const int64_t *shape = args->table->shape;
    if (!check_ids(args->ids, shape[0], args->fault)) return PK_BAD_INDEX;
    for_ranges(args->threads, args->ids->shape[0], 1, 10 + 0.25 * shape[1], copy_rows, args);
    return PK_OK;
}

/* Threads share out the columns, so repeated ids add in order and with no race. */
static void add_columns(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_embedding_grad_args *args = context;
    const int64_t *ids = args->ids->data, width = args->dtable->shape[1];
    for (int64_t i = 0; i < args->ids->shape[0]; i++) {
        element *restrict row = (element *)args->dtable->data + ids[i] * width;
        const element *restrict g = (const element *)args->g->data + i * width;
        for (int64_t column = begin; column < end; column++)
            pk_add_to(row + column, pk_load(g + column));
    }
}

static pk_status embedding_grad(const pk_embedding_grad_args *args) {
    const int64_t *shape = args->dtable->shape;
    if (!check_ids(args->ids, shape[0], args->fault)) return PK_BAD_INDEX;
    for_ranges(args->threads, shape[1], 128, 0.3 * args->ids->shape[0], add_columns, args);
    return PK_OK;
}

PK_KERNEL(embedding, embedding)
PK_KERNEL(embedding_grad, embedding_grad)
