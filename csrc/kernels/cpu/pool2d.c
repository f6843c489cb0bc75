/* Max and average pooling. A task takes LANES planes, one in each lane. A window is added row by
 * row and then divided, and an input adds the gradients of its windows row by row. */
#include <math.h>

#include "planes.h"
#include "scratch.h"

/* One spatial axis. `length` is that of x, and `windows` that of y. */
typedef struct {
    int64_t length, windows, size;
    window_steps steps;
} pool_axis;

/* Along one axis, a window has `count` elements inside x from `first` on. A mean divides by
 * `counted`, which may include padding. */
typedef struct {
    int64_t first, count, counted;
} window_range;

typedef struct {
    pk_pool_kind kind;
    pool_axis h, w;
    int64_t divisor;
    const pk_tensor *x, *y, *g, *dx; /* those that the kernel has */
    int threads;
    int64_t tasks;
    int64_t row_step, col_step; /* between a window's elements */
    int64_t thread_vectors;     /* of scratch, for each thread's interleaved planes */
    vec *interleaved;
    window_range *row_ranges, *col_ranges;
    size_t scratch_bytes;
} pool2d_job;

/* The params of either kernel. */
#define POOL_PARAMS(args)                                                                          \
    .kind = (args)->kind, .divisor = (args)->divisor,                                              \
    .h = {.size = (args)->size_h, .steps = WINDOW_H(args)},                                        \
    .w = {.size = (args)->size_w, .steps = WINDOW_W(args)}

/* Fills in the rest of a job that has its params and its operands. */
static pool2d_job complete_job(pool2d_job j, int max_threads, void *scratch) {
    const pk_tensor *input = j.dx ? j.dx : j.x, *output = j.dx ? j.g : j.y;
    j.h.length = input->shape[1], j.h.windows = output->shape[1];
    j.w.length = input->shape[2], j.w.windows = output->shape[2];
    j.row_step = j.w.length * (j.kind == PK_POOL_MAX ? j.h.steps.dilation : 1);
    j.col_step = j.kind == PK_POOL_MAX ? j.w.steps.dilation : 1;
    j.tasks = ceil_div(input->shape[0], LANES);
    j.threads = pk_threads_for(max_threads, (double)pk_size(input) + (double)pk_size(output));
    j.threads = (int)imax(imin(j.threads, j.tasks), 1);
    /* The gradient of a maximum needs both dx and x. */
    const int input_copies = j.dx && j.kind == PK_POOL_MAX ? 2 : 1;
    j.thread_vectors = j.h.length * j.w.length * input_copies + j.h.windows * j.w.windows;
    scratch_allocator s = {scratch, 0};
    j.interleaved = scratch_alloc(&s, j.threads * j.thread_vectors, sizeof(vec));
    j.row_ranges = scratch_alloc(&s, j.h.windows, sizeof(window_range));
    j.col_ranges = scratch_alloc(&s, j.w.windows, sizeof(window_range));
    j.scratch_bytes = s.used;
    return j;
}

static pool2d_job forward_job(const pk_pool2d_args *args) {
    pool2d_job j = {POOL_PARAMS(args), .x = args->x, .y = args->y};
    return complete_job(j, args->threads, args->scratch);
}

static pool2d_job backward_job(const pk_pool2d_grad_args *args) {
    pool2d_job j = {POOL_PARAMS(args), .x = args->x, .g = args->g, .dx = args->dx};
    return complete_job(j, args->threads, args->scratch);
}

static window_range window_at(pk_pool_kind kind, const pool_axis *a, int64_t i) {
    if (kind == PK_POOL_ADAPTIVE) {
        int64_t first = i * a->length / a->windows;
        int64_t count = ceil_div((i + 1) * a->length, a->windows) - first;
        return (window_range){first, count, count};
    }
    const int64_t padding = a->steps.padding, dilation = a->steps.dilation;
    int64_t start = i * a->steps.stride - padding, skipped = ceil_div(imax(-start, 0), dilation);
    int64_t count = imax(imin(a->size, ceil_div(a->length - start, dilation)) - skipped, 0);
    int64_t counted = kind == PK_POOL_PADDED ? imin(a->size, a->length + padding - start) : count;
    return (window_range){start + skipped * dilation, count, counted};
}

static pk_status run(pool2d_job j, pk_task *task) {
    for (int64_t i = 0; i < j.h.windows; i++) j.row_ranges[i] = window_at(j.kind, &j.h, i);
    for (int64_t i = 0; i < j.w.windows; i++) j.col_ranges[i] = window_at(j.kind, &j.w, i);
    pk_parallel(j.threads, j.tasks, task, &j);
    return PK_OK;
}

static planes planes_of(const pk_tensor *t, int64_t task) {
    int64_t area = t->shape[1] * t->shape[2], first = task * LANES;
    return (planes){(real *)t->data + first * area, area, imin(t->shape[0] - first, LANES), area};
}

static real divisor(const pool2d_job *j, window_range rows, window_range cols) {
    return (real)(j->kind == PK_POOL_DIVISOR ? j->divisor : rows.counted * cols.counted);
}

/* Runs a statement with `at` as the place in a plane of each element of a window. */
#define EACH_IN_WINDOW(j, rows, cols, at)                                                          \
    for (int64_t row_ = 0; row_ < (rows).count; row_++)                                            \
        for (int64_t col_ = 0,                                                                     \
                     at = (rows).first * (j).w.length + row_ * (j).row_step + (cols).first;        \
             col_ < (cols).count; col_++, at += (j).col_step)

PK_INLINE vec_mask beats(vec value, vec best) {
    return (value > best) | (value != value);
}

static void pool_planes(void *context, int64_t task, int worker) {
    const pool2d_job j = *(pool2d_job *)context;
    vec *x = j.interleaved + worker * j.thread_vectors, *y = x + j.h.length * j.w.length;
    interleave((real *)x, LANES, planes_of(j.x, task), NULL);
    for (int64_t row = 0; row < j.h.windows; row++)
        for (int64_t col = 0; col < j.w.windows; col++) {
            window_range rows = j.row_ranges[row], cols = j.col_ranges[col];
            vec result = vec_splat(j.kind == PK_POOL_MAX ? -(real)INFINITY : 0);
            if (j.kind == PK_POOL_MAX) {
                EACH_IN_WINDOW(j, rows, cols, at) {
                    result = vec_select(beats(x[at], result), x[at], result);
                }
            } else {
                EACH_IN_WINDOW(j, rows, cols, at) result += x[at];
                result /= divisor(&j, rows, cols);
            }
            y[row * j.w.windows + col] = result;
        }
    deinterleave(planes_of(j.y, task), (real *)y, LANES, NULL);
}

/* Adds g to dx at the maximum of a window, in each lane. `chosen` is its position in the window. */
PK_INLINE void add_at_argmax(const pool2d_job *j, window_range rows, window_range cols, vec *dx,
                             const vec *x, vec g) {
    vec best = vec_splat(-(real)INFINITY);
    vec_mask chosen = {0}, count = {0};
    EACH_IN_WINDOW(*j, rows, cols, at) {
        vec_mask better = beats(x[at], best);
        best = vec_select(better, x[at], best);
        chosen = (better & count) | (~better & chosen);
        count += 1;
    }
    EACH_IN_WINDOW(*j, rows, cols, at) {
        dx[at] += (vec)((chosen == 0) & (vec_mask)g);
        chosen -= 1;
    }
}

static void unpool_planes(void *context, int64_t task, int worker) {
    const pool2d_job j = *(pool2d_job *)context;
    vec *dx = j.interleaved + worker * j.thread_vectors, *g = dx + j.h.length * j.w.length;
    vec *x = g + j.h.windows * j.w.windows;
    memset(dx, 0, (size_t)(j.h.length * j.w.length) * sizeof(vec));
    interleave((real *)g, LANES, planes_of(j.g, task), NULL);
    if (j.kind == PK_POOL_MAX) interleave((real *)x, LANES, planes_of(j.x, task), NULL);
    for (int64_t row = 0; row < j.h.windows; row++)
        for (int64_t col = 0; col < j.w.windows; col++, g++) {
            window_range rows = j.row_ranges[row], cols = j.col_ranges[col];
            if (j.kind == PK_POOL_MAX) {
                add_at_argmax(&j, rows, cols, dx, x, *g);
            } else {
                vec share = *g / divisor(&j, rows, cols);
                EACH_IN_WINDOW(j, rows, cols, at) dx[at] += share;
            }
        }
    deinterleave(planes_of(j.dx, task), (real *)dx, LANES, NULL);
}

static pk_status pool2d(const pk_pool2d_args *args) {
    return run(forward_job(args), pool_planes);
}

static size_t pool2d_scratch(const pk_pool2d_args *args) {
    return forward_job(args).scratch_bytes;
}

static pk_status pool2d_grad(const pk_pool2d_grad_args *args) {
    return run(backward_job(args), unpool_planes);
}

static size_t pool2d_grad_scratch(const pk_pool2d_grad_args *args) {
    return backward_job(args).scratch_bytes;
}

PK_KERNEL_WITH_SCRATCH(pool2d, pool2d, pool2d_scratch)
PK_KERNEL_WITH_SCRATCH(pool2d_grad, pool2d_grad, pool2d_grad_scratch)
