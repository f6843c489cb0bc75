/* Backpropagation through time for an LSTM or a GRU. The weight's gradient is left to one matmul
 * over all times.
 *
 * dh and dc hold the gradient of the state between steps. A cell leaves in `work` the part of the
 * previous h's gradient that does not pass through the weight, and the product adds the rest. */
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
    p->addends[p->n_addends++] = (matrix){r->work, r->width, 1};
}

/* `dinputs` may be `gates`, so a lane reads all of its gates before it writes any. */
static void lstm_row(int64_t n, const real *gates, const real *previous_c, const real *dh, real *dc,
                     real *dinputs, real *direct) {
    real *squashed = direct;
    EACH_LANE for (int64_t j = 0; j < n; j++) squashed[j] =
        pk_tanh(gates[n + j] * previous_c[j] + gates[j] * gates[2 * n + j]);
    EACH_LANE for (int64_t j = 0; j < n; j++) {
        const real input = gates[j], forget = gates[n + j], candidate = gates[2 * n + j];
        const real output = gates[3 * n + j], s = squashed[j];
        const real total = dc[j] + dh[j] * output * pk_fma(-s, s, 1);
        dinputs[j] = total * candidate * (input * (1 - input));
        dinputs[n + j] = total * previous_c[j] * (forget * (1 - forget));
        dinputs[2 * n + j] = total * input * pk_fma(-candidate, candidate, 1);
        dinputs[3 * n + j] = dh[j] * s * (output * (1 - output));
        dc[j] = total * forget;
        direct[j] = 0;
    }
}

static void gru_row(int64_t n, const real *gates, const real *product, const real *previous_h,
                    const real *dh, real *dinputs, real *dproducts, real *direct) {
    EACH_LANE for (int64_t j = 0; j < n; j++) {
        const real reset = gates[j], update = gates[n + j], candidate = gates[2 * n + j];
        const real dcandidate = dh[j] * (1 - update) * pk_fma(-candidate, candidate, 1);
        const real dupdate = dh[j] * (previous_h[j] - candidate) * (update * (1 - update));
        dinputs[j] = dproducts[j] = dcandidate * product[j] * (reset * (1 - reset));
        dinputs[n + j] = dproducts[n + j] = dupdate;
        dinputs[2 * n + j] = dcandidate;
        dproducts[2 * n + j] = dcandidate * reset;
        direct[j] = dh[j] * update;
    }
}

static void cell(const recurrence *r, int64_t step, int64_t row) {
    const arguments *args = r->args;
    const int64_t t = time_of(r, step), n = r->width;
    const real *gates = row_at(args->gates, t, row), *extra = row_at(args->extra, t, row);
    const real *g = row_at(args->gs, t, row);
    real *dinputs = row_at(args->dinputs, t, row), *dproducts = row_at(args->dproducts, t, row);
    real *dh = (real *)args->dh->data + row * n, *direct = r->work + row * n;
    EACH_LANE for (int64_t j = 0; j < n; j++) dh[j] += g[j];
    if (is_padding(args->mask, t, row)) {
        copy_reals(direct, dh, n);
        memset(dinputs, 0, r->depth * sizeof(real));
        if (dproducts) memset(dproducts, 0, r->depth * sizeof(real));
    } else if (args->dc->data) {
        lstm_row(n, gates, extra, dh, (real *)args->dc->data + row * n, dinputs, direct);
    } else {
        const real *previous = row_at(args->hs, t + args->reverse, row);
        gru_row(n, gates, extra, previous, dh, dinputs, dproducts, direct);
    }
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
