/* Looks up rows of a table, and adds their gradients back to it. */
#include "ranges.h"
#include "runs.h"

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
    const pk_floats table = floats_of(args->table), out = floats_of(args->out);
    for (int64_t i = begin; i < end; i++)
        move_floats(pk_floats_from(out, i * width), pk_floats_from(table, ids[i] * width), width);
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
    real *dtable = (real *)args->dtable->data + begin;
    const pk_floats g = pk_floats_from(floats_of(args->g), begin);
    for (int64_t i = 0; i < args->ids->shape[0]; i++)
        add_floats(dtable + ids[i] * width, pk_floats_from(g, i * width), end - begin);
}

static pk_status embedding_grad(const pk_embedding_grad_args *args) {
    const int64_t *shape = args->dtable->shape;
    if (!check_ids(args->ids, shape[0], args->fault)) return PK_BAD_INDEX;
    for_ranges(args->threads, shape[1], 128, 0.3 * args->ids->shape[0], add_columns, args);
    return PK_OK;
}

PK_KERNEL(embedding, embedding)
PK_KERNEL(embedding_grad, embedding_grad)
