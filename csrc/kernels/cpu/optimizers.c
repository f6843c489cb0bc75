/* One pass over all parameters, laid end to end and shared evenly among the threads. */
#include "prefetch.h"
#include "ranges.h"
#include "shared/updates.h"
#include "vec_floats.h"

/* The number, from 1, of the update that parameter i is about to get. */
static int64_t next_step(pk_tensors steps, int i) {
    return pk_read_count(pk_at(steps, i)->data, pk_at(steps, i)->dtype) + 1;
}

/* After the update, because several threads may read one parameter's count during it. */
static void count_steps(pk_tensors steps) {
    for (int i = 0; i < steps.count; i++)
        pk_raise_count(pk_at(steps, i)->data, pk_at(steps, i)->dtype);
}

/* Updates n elements of one parameter, from number `first` on. `g` and `p` point to the first. */
typedef void update_rule(const void *state, int64_t first, int64_t n, const real *restrict g,
                         real *restrict p);

/* Narrow operands pass through blocks that stay in the first-level cache. A `shared` parameter is
 * in the caches of other cores too, since backward has just read it there, and a store waits until
 * their copies are invalidated. Asking for the lines early overlaps those waits. */
PK_INLINE void update_range(update_rule *rule, const void *state, int64_t first, int64_t last,
                            pk_floats grad, pk_floats parameter, real *master, bool shared) {
    enum { BLOCK = 128, AHEAD = 4 * BLOCK };
    const bool in_place = !pk_is_narrow(grad) && !pk_is_narrow(parameter) && !master;
    const int64_t block = in_place && !shared ? last - first : BLOCK;
    real g[BLOCK], stored[BLOCK];
    for (int64_t at = first; at < last; at += block) {
        const int64_t n = imin(block, last - at);
        if (shared && at + AHEAD < last)
            prefetch_bytes(pk_floats_from(parameter, at + AHEAD).data,
                           imin(BLOCK, last - at - AHEAD) * pk_itemsize(parameter.dtype), true);
        if (in_place) {
            rule(state, at, n, (real *)grad.data + at, (real *)parameter.data + at);
            continue;
        }
        copy_floats(reals_at(g), pk_floats_from(grad, at), n);
        copy_floats(reals_at(stored), pk_floats_from(parameter, at), n);
        real *p = master ? master + at : stored;
        if (master)
            for (int64_t i = 0; i < n; i++) p[i] = pk_master_if_current(p[i], stored[i]);
        rule(state, at, n, g, p);
        copy_floats(pk_floats_from(parameter, at), reals_at(p), n);
    }
}

typedef struct {
    pk_adamw_factors factors;
    real *m, *v, *max_v;
} adamw_state;

static inline void adamw_rule(const void *context, int64_t first, int64_t n, const real *restrict g,
                              real *restrict p) {
    const adamw_state *state = context;
    const pk_adamw_factors f = state->factors;
    real *restrict m = state->m + first, *restrict v = state->v + first;
    if (state->max_v) {
        real *restrict max_v = state->max_v + first;
        for (int64_t i = 0; i < n; i++) pk_amsgrad_update(f, g[i], &p[i], &m[i], &v[i], &max_v[i]);
    } else {
        for (int64_t i = 0; i < n; i++) pk_adamw_update(f, g[i], &p[i], &m[i], &v[i]);
    }
}

static void adamw_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_adamw_args *args = context;
    const double *hyper = args->hyper->data;
    const real grad_scale = pk_grad_scale(hyper, args->squares->data, args->maximize);
    const bool shared = end - begin < total_size(args->grads);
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
        const adamw_state state = {factors[decays], pk_at(args->m, i)->data,
                                   pk_at(args->v, i)->data, pk_at(args->max_v, i)->data};
        update_range(adamw_rule, &state, first, last, floats_of(grad),
                     floats_of(pk_at(args->parameters, i)), pk_at(args->masters, i)->data, shared);
    }
}

static pk_status adamw(const pk_adamw_args *args) {
    for_ranges(args->threads, total_size(args->grads), 16, 1.1, adamw_range, args);
    count_steps(args->steps);
    return PK_OK;
}

typedef struct {
    pk_sgd_factors factors;
    real *buffer;
} sgd_state;

static inline void sgd_rule(const void *context, int64_t first, int64_t n, const real *restrict g,
                            real *restrict p) {
    const sgd_state *state = context;
    const pk_sgd_factors f = state->factors;
    if (state->buffer) {
        real *restrict buffer = state->buffer + first;
        for (int64_t i = 0; i < n; i++) pk_sgd_update(f, g[i], &p[i], &buffer[i]);
    } else {
        for (int64_t i = 0; i < n; i++) pk_sgd_update(f, g[i], &p[i], NULL);
    }
}

static void sgd_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_sgd_args *args = context;
    const double *hyper = args->hyper->data;
    const real grad_scale = pk_grad_scale(hyper, args->squares->data, args->maximize);
    const bool shared = end - begin < total_size(args->grads);
    int64_t first, last;
    for (int i = 0; end > 0; i++) {
        const pk_tensor *grad = pk_at(args->grads, i);
        if (!take_overlap(pk_size(grad), &begin, &end, &first, &last)) continue;
        const pk_sgd_factors f = pk_sgd_prepare(hyper, grad_scale, pk_flag_at(args->decays, i),
                                                next_step(args->steps, i));
        const sgd_state state = {f, pk_at(args->buffers, i)->data};
        update_range(sgd_rule, &state, first, last, floats_of(grad),
                     floats_of(pk_at(args->parameters, i)), pk_at(args->masters, i)->data, shared);
    }
}

static pk_status sgd(const pk_sgd_args *args) {
    for_ranges(args->threads, total_size(args->grads), 16, 0.4, sgd_range, args);
    count_steps(args->steps);
    return PK_OK;
}

PK_KERNEL(adamw, adamw)
PK_KERNEL(sgd, sgd)
