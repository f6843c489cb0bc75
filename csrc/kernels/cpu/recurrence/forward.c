/* The forward of an LSTM or a GRU over a whole sequence. */
#include "recurrence.h"

typedef pk_recurrence_args arguments;

static int64_t time_of(const recurrence *r, int64_t step) {
    return ((const arguments *)r->args)->reverse ? r->steps - 1 - step : step;
}

static void describe(const recurrence *r, int64_t step, gemm_block *p) {
    const arguments *args = r->args;
    const int64_t t = time_of(r, step);
    p->a = (matrix){row_at(args->hs, t + args->reverse, 0), r->width, 1};
    p->c = (matrix){r->work, r->cols, 1};
    if (args->c->data)
        p->links[p->n_links++] = (gemm_link){PK_LINK_ADD, {row_at(args->inputs, t, 0), r->cols, 1}};
    else if (args->bias->data)
        p->links[p->n_links++] = (gemm_link){PK_LINK_ADD, {args->bias->data, 0, 1}};
}

static void cell(const recurrence *r, int64_t step, int64_t row) {
    const arguments *args = r->args;
    const int64_t t = time_of(r, step), n = r->width;
    const real *previous = row_at(args->hs, t + args->reverse, row);
    real *h = row_at(args->hs, t + !args->reverse, row), *extra = row_at(args->extra, t, row);
    real *products = r->work + row * r->cols;
    real *gates = args->gates->data ? row_at(args->gates, t, row) : products;
    real *c = args->c->data ? (real *)args->last_c->data + row * n : NULL;
    pk_cell(n, is_padding(args->mask, t, row), gates, extra, h, c, products,
            row_at(args->inputs, t, row), previous);
}

static recurrence plan(const arguments *args, scratch_allocator *scratch) {
    const int64_t *shape = args->inputs->shape, n = args->weight->shape[1];
    recurrence r = {.args = args,
                    .steps = shape[0],
                    .batch = shape[1],
                    .width = n,
                    .b = {args->weight->data, 1, n},
                    .depth = n,
                    .cols = shape[2],
                    .describe = describe,
                    .cell = cell};
    lay_out(&r, scratch, r.cols);
    return r;
}

static size_t forward_scratch(const arguments *args) {
    scratch_allocator scratch = {0};
    plan(args, &scratch);
    return scratch.used;
}

static pk_status forward(const arguments *args) {
    recurrence r = plan(args, &(scratch_allocator){args->scratch, 0});
    const int64_t size = r.batch * r.width;
    copy_reals(row_at(args->hs, args->reverse ? r.steps : 0, 0), args->h->data, size);
    if (args->c->data) copy_reals(args->last_c->data, args->c->data, size);
    run_steps(&r, args->threads);
    return PK_OK;
}

PK_KERNEL_WITH_SCRATCH(recurrence, forward, forward_scratch)
