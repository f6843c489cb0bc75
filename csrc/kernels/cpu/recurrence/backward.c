/* Backpropagation through time for an LSTM or a GRU. The weight's gradient is left to one matmul
 * over all times. */
#include "recurrence.h"

typedef pk_recurrence_grad_args arguments;

static int64_t time_of(const recurrence *r, int64_t step) {
    return ((const arguments *)r->args)->reverse ? step : r->steps - 1 - step;
}

static void describe(const recurrence *r, int64_t step, gemm_block *p) {
    const arguments *args = r->args;
    const pk_tensor *dproducts = args->dproducts->data ? args->dproducts : args->dinputs;
    p->a = (matrix){row_at(dproducts, time_of(r, step), 0), r->depth, 1};
    p->c = (matrix){args->dh->data, r->width, 1};
    p->links[p->n_links++] = (gemm_link){PK_LINK_ADD, {r->work, r->width, 1}};
}

static void cell(const recurrence *r, int64_t step, int64_t row) {
    const arguments *args = r->args;
    const int64_t t = time_of(r, step), n = r->width;
    const real *gates = row_at(args->gates, t, row), *extra = row_at(args->extra, t, row);
    const real *g = row_at(args->gs, t, row);
    real *dinputs = row_at(args->dinputs, t, row), *dproducts = row_at(args->dproducts, t, row);
    real *dh = (real *)args->dh->data + row * n, *direct = r->work + row * n;
    real *dc = args->dc->data ? (real *)args->dc->data + row * n : NULL;
    pk_cell_grad(n, is_padding(args->mask, t, row), dinputs, dproducts, direct, dh, dc, g, gates,
                 extra, row_at(args->hs, t + args->reverse, row));
}

static recurrence plan(const arguments *args, scratch_allocator *scratch) {
    const int64_t *shape = args->gates->shape, n = args->weight->shape[1];
    recurrence r = {.args = args,
                    .steps = shape[0],
                    .batch = shape[1],
                    .width = n,
                    .b = {args->weight->data, n, 1},
                    .depth = shape[2],
                    .cols = n,
                    .describe = describe,
                    .cell = cell,
                    .cell_first = true};
    lay_out(&r, scratch, n);
    return r;
}

static size_t backward_scratch(const arguments *args) {
    scratch_allocator scratch = {0};
    plan(args, &scratch);
    return scratch.used;
}

static pk_status backward(const arguments *args) {
    recurrence r = plan(args, &(scratch_allocator){args->scratch, 0});
    copy_reals(args->dh->data, args->gh->data, r.batch * r.width);
    if (args->dc->data) copy_reals(args->dc->data, args->gc->data, r.batch * r.width);
    run_steps(&r, args->threads);
    return PK_OK;
}

PK_KERNEL_WITH_SCRATCH(recurrence_grad, backward, backward_scratch)
