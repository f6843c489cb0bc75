/* Max and average pooling. A task takes LANES planes, one in each lane. */
#include <math.h>

#include "planes.h"

enum { MAX, DIVISOR, INSIDE, PADDED, ADAPTIVE };

/* Along one axis, a window's elements inside x, and how many its mean counts. */
typedef struct {
    int64_t first, count, counted;
} span;

typedef struct {
    const pk_call *call;
    int kind, threads;
    int64_t planes, height, width, rows, cols; /* x is height x width, and y rows x cols */
    int64_t row_step, col_step;                /* between a window's elements */
    int64_t bench;                             /* a thread's vectors of scratch */
    span *down, *across;
} job;

static job make_job(const pk_call *call, const pk_tensor *x, const pk_tensor *y) {
    job j = {.call = call,
             .kind = (int)call->param[0].i,
             .planes = x->shape[0],
             .height = x->shape[1],
             .width = x->shape[2],
             .rows = y->shape[1],
             .cols = y->shape[2]};
    j.row_step = j.width * (j.kind == MAX ? call->param[7].i : 1);
    j.col_step = j.kind == MAX ? call->param[8].i : 1;
    j.threads = pk_threads_for(call->threads, (double)pk_size(x) + (double)pk_size(y));
    j.threads = (int)imax(imin(j.threads, ceil_div(j.planes, LANES)), 1);
    j.bench = j.height * j.width * (call->n_in == 2 && j.kind == MAX ? 2 : 1) + j.rows * j.cols;
    return j;
}

static size_t scratch_bytes(job j) {
    return (size_t)(j.threads * j.bench) * sizeof(vec) + (size_t)(j.rows + j.cols) * sizeof(span);
}

static span span_at(int kind, int64_t i, int64_t length, int64_t windows, const pk_param *params) {
    if (kind == ADAPTIVE) {
        int64_t first = i * length / windows, count = ceil_div((i + 1) * length, windows) - first;
        return (span){first, count, count};
    }
    int64_t size = params[0].i, before = params[4].i, dilation = params[6].i;
    int64_t start = i * params[2].i - before, skipped = ceil_div(imax(-start, 0), dilation);
    int64_t count = imax(imin(size, ceil_div(length - start, dilation)) - skipped, 0);
    return (span){start + skipped * dilation, count,
                  kind == PADDED ? imin(size, length + before - start) : count};
}

static pk_status run(job j, pk_task *task) {
    const pk_param *params = j.call->param;
    j.down = (span *)((vec *)j.call->scratch + j.threads * j.bench);
    j.across = j.down + j.rows;
    for (int64_t i = 0; i < j.rows; i++)
        j.down[i] = span_at(j.kind, i, j.height, j.rows, params + 1);
    for (int64_t i = 0; i < j.cols; i++)
        j.across[i] = span_at(j.kind, i, j.width, j.cols, params + 2);
    pk_parallel(j.threads, ceil_div(j.planes, LANES), task, &j);
    return PK_OK;
}

static planes planes_of(const pk_tensor *t, int64_t task) {
    int64_t area = t->shape[1] * t->shape[2], first = task * LANES;
    return (planes){(real *)t->data + first * area, area, imin(t->shape[0] - first, LANES), area};
}

static real divisor(const job *j, span down, span across) {
    return (real)(j->kind == DIVISOR ? j->call->param[9].i : down.counted * across.counted);
}

/* Runs a statement with `at` as the place in a plane of each element of a window. */
#define EACH_IN_WINDOW(j, down, across, at)                                                        \
    for (int64_t row_ = 0; row_ < (down).count; row_++)                                            \
        for (int64_t col_ = 0,                                                                     \
                     at = (down).first * (j).width + row_ * (j).row_step + (across).first;         \
             col_ < (across).count; col_++, at += (j).col_step)

VEC_INLINE vec_mask beats(vec value, vec best) {
    return (value > best) | (value != value);
}

static void pool_planes(void *context, int64_t task, int worker) {
    const job j = *(job *)context;
    vec *x = (vec *)j.call->scratch + worker * j.bench, *y = x + j.height * j.width;
    interleave((real *)x, LANES, planes_of(&j.call->in[0], task));
    for (int64_t row = 0; row < j.rows; row++)
        for (int64_t col = 0; col < j.cols; col++) {
            span down = j.down[row], across = j.across[col];
            vec result = vec_splat(j.kind == MAX ? -(real)INFINITY : 0);
            if (j.kind == MAX) {
                EACH_IN_WINDOW(j, down, across, at) {
                    result = vec_select(beats(x[at], result), x[at], result);
                }
            } else {
                EACH_IN_WINDOW(j, down, across, at) result += x[at];
                result /= divisor(&j, down, across);
            }
            y[row * j.cols + col] = result;
        }
    deinterleave(planes_of(j.call->out, task), (real *)y, LANES);
}

VEC_INLINE void give_to_max(const job *j, span down, span across, vec *dx, const vec *x, vec g) {
    vec best = vec_splat(-(real)INFINITY);
    vec_mask chosen = {0}, count = {0};
    EACH_IN_WINDOW(*j, down, across, at) {
        vec_mask better = beats(x[at], best);
        best = vec_select(better, x[at], best);
        chosen = (better & count) | (~better & chosen);
        count += 1;
    }
    EACH_IN_WINDOW(*j, down, across, at) {
        dx[at] += (vec)((chosen == 0) & (vec_mask)g);
        chosen -= 1;
    }
}

static void unpool_planes(void *context, int64_t task, int worker) {
    const job j = *(job *)context;
    vec *dx = (vec *)j.call->scratch + worker * j.bench, *g = dx + j.height * j.width;
    vec *x = g + j.rows * j.cols;
    memset(dx, 0, (size_t)(j.height * j.width) * sizeof(vec));
    interleave((real *)g, LANES, planes_of(&j.call->in[0], task));
    if (j.kind == MAX) interleave((real *)x, LANES, planes_of(&j.call->in[1], task));
    for (int64_t row = 0; row < j.rows; row++)
        for (int64_t col = 0; col < j.cols; col++, g++) {
            span down = j.down[row], across = j.across[col];
            if (j.kind == MAX) {
                give_to_max(&j, down, across, dx, x, *g);
            } else {
                vec share = *g / divisor(&j, down, across);
                EACH_IN_WINDOW(j, down, across, at) dx[at] += share;
            }
        }
    deinterleave(planes_of(j.call->out, task), (real *)dx, LANES);
}

static pk_status pool2d(const pk_call *call) {
    return run(make_job(call, call->in, call->out), pool_planes);
}

static size_t pool2d_scratch(const pk_call *call) {
    return scratch_bytes(make_job(call, call->in, call->out));
}

static pk_status pool2d_grad(const pk_call *call) {
    return run(make_job(call, call->out, call->in), unpool_planes);
}

static size_t pool2d_grad_scratch(const pk_call *call) {
    return scratch_bytes(make_job(call, call->out, call->in));
}

const pk_kernel PK_SYMBOL(pool2d) = {pool2d, pool2d_scratch};
const pk_kernel PK_SYMBOL(pool2d_grad) = {pool2d_grad, pool2d_grad_scratch};
