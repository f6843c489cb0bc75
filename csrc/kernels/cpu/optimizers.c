/* One pass over all parameters, laid end to end and shared evenly among the threads. */
#include "ranges.h"
#include "real.h"
#include "shared/updates.h"

enum { AMSGRAD_OUTS = 5 };

typedef struct {
    const pk_call *call;
    const double *hyper;
    real grad_scale;
    int outs; /* for each parameter; the last is its step count */
} update_job;

static void adamw_elements(pk_adamw_factors f, int64_t first, int64_t last, const real *restrict g,
                           real *restrict p, real *restrict m, real *restrict v,
                           real *restrict most) {
    if (most)
        for (int64_t i = first; i < last; i++)
            pk_amsgrad_update(f, g[i], &p[i], &m[i], &v[i], &most[i]);
    else
        for (int64_t i = first; i < last; i++) pk_adamw_update(f, g[i], &p[i], &m[i], &v[i]);
}

static void adamw_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const update_job *job = context;
    const pk_call *call = job->call;
    /* Parameters nearly always share a step count, and the powers cost as much as a small one. */
    pk_adamw_factors factors[2] = {0};
    int64_t prepared_for[2] = {0}, first, last;
    for (int i = 0; end > 0; i++) {
        if (!take_overlap(pk_size(&call->in[i]), &begin, &end, &first, &last)) continue;
        const pk_tensor *state = &call->out[job->outs * i];
        int64_t step = *(const int64_t *)state[job->outs - 1].data + 1;
        int decays = call->param[1 + i].i != 0;
        if (prepared_for[decays] != step)
            factors[decays] = pk_adamw_prepare(job->hyper, job->grad_scale, decays, step);
        prepared_for[decays] = step;
        adamw_elements(factors[decays], first, last, call->in[i].data, state[0].data, state[1].data,
                       state[2].data, job->outs == AMSGRAD_OUTS ? state[3].data : NULL);
    }
}

static void sgd_elements(pk_sgd_factors f, int64_t first, int64_t last, const real *restrict g,
                         real *restrict p, real *restrict buffer) {
    if (buffer)
        for (int64_t i = first; i < last; i++) pk_sgd_update(f, g[i], &p[i], &buffer[i]);
    else
        for (int64_t i = first; i < last; i++) pk_sgd_update(f, g[i], &p[i], NULL);
}

static void sgd_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const update_job *job = context;
    const pk_call *call = job->call;
    int64_t first, last;
    for (int i = 0; end > 0; i++) {
        if (!take_overlap(pk_size(&call->in[i]), &begin, &end, &first, &last)) continue;
        const pk_tensor *state = &call->out[job->outs * i];
        int64_t step = *(const int64_t *)state[2].data + 1;
        pk_sgd_factors f =
            pk_sgd_prepare(job->hyper, job->grad_scale, call->param[1 + i].i != 0, step);
        sgd_elements(f, first, last, call->in[i].data, state[0].data, state[1].data);
    }
}

static pk_status update(const pk_call *call, double cycles, range_task *run) {
    int count = call->n_in - 2, outs = count ? call->n_out / count : 0;
    const double *hyper = call->in[count].data, *squares = call->in[count + 1].data;
    update_job job = {call, hyper, pk_grad_scale(hyper, squares, call->param[0].i != 0), outs};
    for_ranges(call->threads, total_size(call->in, count), 16, cycles, run, &job);
    for (int i = 1; i <= count; i++) ++*(int64_t *)call->out[outs * i - 1].data;
    return PK_OK;
}

static pk_status adamw(const pk_call *call) {
    return update(call, 1.1, adamw_range);
}

static pk_status sgd(const pk_call *call) {
    return update(call, 0.4, sgd_range);
}

const pk_kernel PK_SYMBOL(adamw) = {adamw, NULL};
const pk_kernel PK_SYMBOL(sgd) = {sgd, NULL};
