/* One pass over all parameters, laid end to end and shared evenly among the threads. */
#include "ranges.h"
#include "shared/updates.h"

/* The number, from 1, of the update that parameter i is about to get. */
static int64_t next_step(pk_tensors steps, int i) {
    return pk_read_count(pk_at(steps, i)->data, pk_at(steps, i)->dtype) + 1;
}

/* After the update, because several threads may read one parameter's count during it. */
static void count_steps(pk_tensors steps) {
    for (int i = 0; i < steps.count; i++)
        pk_raise_count(pk_at(steps, i)->data, pk_at(steps, i)->dtype);
}

static void adamw_elements(pk_adamw_factors f, int64_t first, int64_t last, const real *restrict g,
                           real *restrict p, real *restrict m, real *restrict v,
                           real *restrict max_v) {
    if (max_v)
        for (int64_t i = first; i < last; i++)
            pk_amsgrad_update(f, g[i], &p[i], &m[i], &v[i], &max_v[i]);
    else
        for (int64_t i = first; i < last; i++) pk_adamw_update(f, g[i], &p[i], &m[i], &v[i]);
}

static void adamw_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_adamw_args *args = context;
    const double *hyper = args->hyper->data;
    const real grad_scale = pk_grad_scale(hyper, args->squares->data, args->maximize);
    /* The factors take two calls of pow, which cost as much as updating a small tensor. Parameters
     * nearly always share a step count, so they are cached, with and without decay. */
    pk_adamw_factors factors[2] = {0};
    int64_t prepared_for[2] = {0}, first, last;
    for (int i = 0; end > 0; i++) {
        const pk_tensor *grad = pk_at(args->grads, i);
        if (!take_overlap(pk_size(grad), &begin, &end, &first, &last)) continue;
        const int64_t step = next_step(args->steps, i);
        const bool decays = pk_flag_at(args->decays, i);
        if (prepared_for[decays] != step)
            factors[decays] = pk_adamw_prepare(hyper, grad_scale, decays, args->coupled, step);
        prepared_for[decays] = step;
        adamw_elements(factors[decays], first, last, grad->data, pk_at(args->parameters, i)->data,
                       pk_at(args->m, i)->data, pk_at(args->v, i)->data,
                       pk_at(args->max_v, i)->data);
    }
}

static pk_status adamw(const pk_adamw_args *args) {
    for_ranges(args->threads, total_size(args->grads), 16, 1.1, adamw_range, args);
    count_steps(args->steps);
    return PK_OK;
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
    const pk_sgd_args *args = context;
    const double *hyper = args->hyper->data;
    const real grad_scale = pk_grad_scale(hyper, args->squares->data, args->maximize);
    int64_t first, last;
    for (int i = 0; end > 0; i++) {
        const pk_tensor *grad = pk_at(args->grads, i);
        if (!take_overlap(pk_size(grad), &begin, &end, &first, &last)) continue;
        const pk_sgd_factors f = pk_sgd_prepare(hyper, grad_scale, pk_flag_at(args->decays, i),
                                                next_step(args->steps, i));
        sgd_elements(f, first, last, grad->data, pk_at(args->parameters, i)->data,
                     pk_at(args->buffers, i)->data);
    }
}

static pk_status sgd(const pk_sgd_args *args) {
    for_ranges(args->threads, total_size(args->grads), 16, 0.4, sgd_range, args);
    count_steps(args->steps);
    return PK_OK;
}

PK_KERNEL(adamw, adamw)
PK_KERNEL(sgd, sgd)
