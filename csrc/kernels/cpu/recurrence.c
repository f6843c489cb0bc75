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
        p->addends[p->n_addends++] = (matrix){row_at(args->inputs, t, 0), r->cols, 1};
    else if (args->bias->data)
        p->addends[p->n_addends++] = (matrix){args->bias->data, 0, 1};
}

/* Each activation has a short loop of its own, so that many of its iterations overlap. */
static void lstm_row(int64_t n, const real *sums, real *gates, real *c, real *h) {
    EACH_LANE for (int64_t j = 0; j < 2 * n; j++) gates[j] = pk_sigmoid(sums[j]);
    EACH_LANE for (int64_t j = 2 * n; j < 3 * n; j++) gates[j] = pk_tanh(sums[j]);
    EACH_LANE for (int64_t j = 3 * n; j < 4 * n; j++) gates[j] = pk_sigmoid(sums[j]);
    const real *input = gates, *forget = gates + n, *candidate = gates + 2 * n;
    EACH_LANE for (int64_t j = 0; j < n; j++) c[j] = forget[j] * c[j] + input[j] * candidate[j];
    EACH_LANE for (int64_t j = 0; j < n; j++) h[j] = gates[3 * n + j] * pk_tanh(c[j]);
}

static void gru_row(int64_t n, const real *inputs, const real *products, real *gates,
                    const real *previous, real *h) {
    EACH_LANE for (int64_t j = 0; j < 2 * n; j++) gates[j] = pk_sigmoid(inputs[j] + products[j]);
    real *candidate = gates + 2 * n;
    EACH_LANE for (int64_t j = 0; j < n; j++) candidate[j] =
        pk_tanh(inputs[2 * n + j] + gates[j] * products[2 * n + j]);
    EACH_LANE for (int64_t j = 0; j < n; j++) h[j] =
        candidate[j] + gates[n + j] * (previous[j] - candidate[j]);
}

static void cell(const recurrence *r, int64_t step, int64_t row) {
    const arguments *args = r->args;
    const int64_t t = time_of(r, step), n = r->width;
    const real *previous = row_at(args->hs, t + args->reverse, row);
    real *h = row_at(args->hs, t + !args->reverse, row), *extra = row_at(args->extra, t, row);
    real *products = r->work + row * r->cols;
    real *gates = args->gates->data ? row_at(args->gates, t, row) : products;
    real *c = args->c->data ? (real *)args->last_c->data + row * n : NULL;
    if (extra) copy_reals(extra, c ? c : products + 2 * n, n);
    if (is_padding(args->mask, t, row)) {
        copy_reals(h, previous, n);
        memset(gates, 0, r->cols * sizeof(real));
    } else if (c) {
        lstm_row(n, products, gates, c, h);
    } else {
        gru_row(n, row_at(args->inputs, t, row), products, gates, previous, h);
    }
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
