/* Gather, scatter and scatter-add, along the middle axis of (outer, n, inner). Where an index is
 * broadcast along `inner`, they move a whole row for it. */
#include <string.h>

#include "lines.h"

/* The int64 kernels are compiled with the float64 ones, and share their code that only copies. */
_Static_assert(!PK_ONCE_PER_ISA || sizeof(element) == sizeof(int64_t), "an int64 is an element");

static inline int64_t index_at(const pk_tensor *indices, int64_t outer, int64_t at, int64_t inner) {
    return ((const int64_t *)indices->data)[offset_of(indices, outer, at, inner)];
}

static inline element *element_at(const pk_tensor *t, int64_t outer, int64_t at, int64_t inner) {
    return (element *)t->data + offset_of(t, outer, at < 0 ? at + t->shape[1] : at, inner);
}

/* An index that is broadcast is read once. There must be at least one. */
static bool check_indices(const pk_tensor *indices, int64_t low, int64_t n, pk_fault *fault) {
    int64_t shape[3];
    for (int d = 0; d < 3; d++) shape[d] = indices->strides[d] ? indices->shape[d] : 1;
    for (int64_t outer = 0; outer < shape[0]; outer++)
        for (int64_t at = 0; at < shape[1]; at++)
            for (int64_t inner = 0; inner < shape[2]; inner++) {
                int64_t index = index_at(indices, outer, at, inner);
                if (index < low || index >= n) {
                    *fault = (pk_fault){index, n};
                    return false;
                }
            }
    return true;
}

static bool moves_rows(const pk_tensor *indices, const pk_tensor *to, const pk_tensor *from) {
    return indices->shape[2] > 1 && indices->strides[2] == 0 && to->strides[2] == 1 &&
           from->strides[2] == 1;
}

/* A row is one (outer, j) pair of the indices. A constant width of 1 removes the inner loop. */
PK_INLINE void gather_rows_of(int64_t width, const pk_gather_args *args, int64_t begin,
                              int64_t end) {
    const pk_tensor indices = *args->indices, x = *args->x;
    const int64_t picks = indices.shape[1];
    const bool whole = width > 1 && moves_rows(&indices, args->out, &x);
    element *out = (element *)args->out->data + begin * width;
    for (int64_t outer = begin / picks; outer * picks < end; outer++) {
        const int64_t last = imin(end - outer * picks, picks);
        for (int64_t at = imax(begin - outer * picks, 0); at < last; at++, out += width)
            for (int64_t inner = 0; inner < width; inner++) {
                const element *from =
                    element_at(&x, outer, index_at(&indices, outer, at, inner), inner);
                if (whole) {
                    memcpy(out, from, width * sizeof *out);
                    break;
                }
                memcpy(out + inner, from, sizeof *out);
            }
    }
}

static void gather_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_gather_args *args = context;
    if (args->indices->shape[2] == 1)
        gather_rows_of(1, args, begin, end);
    else
        gather_rows_of(args->indices->shape[2], args, begin, end);
}

static pk_status gather(const pk_gather_args *args) {
    const int64_t *shape = args->indices->shape, n = args->x->shape[1];
    if (pk_size(args->indices) == 0) return PK_OK;
    if (!check_indices(args->indices, -n, n, args->fault)) return PK_BAD_INDEX;
    const double cycles = moves_rows(args->indices, args->out, args->x) ? 0.3 : 3;
    for_ranges(args->threads, shape[0] * shape[1], 16, cycles * shape[2], gather_rows, args);
    return PK_OK;
}

typedef enum { ASSIGN, ADD_FLOATS, ADD_INTEGERS } scatter_kind;

PK_INLINE void put(scatter_kind kind, element *restrict to, const element *restrict from,
                   int64_t count) {
    if (kind == ASSIGN) memcpy(to, from, count * sizeof *to);
    if (kind == ADD_FLOATS)
        for (int64_t i = 0; i < count; i++) pk_add_to(to + i, pk_load(from + i));
    if (kind == ADD_INTEGERS) /* unsigned, so that an overflow wraps */
        for (int64_t i = 0; i < count; i++) ((uint64_t *)to)[i] += ((const uint64_t *)from)[i];
}

typedef struct {
    const pk_tensor *out, *indices, *values;
} scatter_job;

/* Each line belongs to one thread, so repeated indices write in order and with no race. */
PK_INLINE void scatter_lines(scatter_kind kind, const scatter_job *job, int64_t begin,
                             int64_t end) {
    const pk_tensor out = *job->out, indices = *job->indices, values = *job->values;
    const bool whole = moves_rows(&indices, &out, &values);
    for (line_group lines; begin < end; begin += lines.count) {
        lines = line_group_at(begin, end, indices.shape[2], INT64_MAX);
        if (lines.count == 1) {
            for (int64_t at = 0; at < indices.shape[1]; at++) {
                const int64_t index = index_at(&indices, lines.outer, at, lines.inner);
                put(kind, element_at(&out, lines.outer, index, lines.inner),
                    element_at(&values, lines.outer, at, lines.inner), 1);
            }
            continue;
        }
        for (int64_t at = 0; at < indices.shape[1]; at++)
            for (int64_t inner = lines.inner; inner < lines.inner + lines.count; inner++) {
                const int64_t index = index_at(&indices, lines.outer, at, inner);
                element *to = element_at(&out, lines.outer, index, inner);
                const element *from = element_at(&values, lines.outer, at, inner);
                if (whole) {
                    put(kind, to, from, lines.count);
                    break;
                }
                put(kind, to, from, 1);
            }
    }
}

static pk_status check_and_scatter(scatter_job job, int64_t low, range_task *lines, int threads,
                                   pk_fault *fault) {
    const int64_t *shape = job.indices->shape;
    if (pk_size(job.indices) == 0) return PK_OK;
    if (!check_indices(job.indices, low, job.out->shape[1], fault)) return PK_BAD_INDEX;
    const double cycles = moves_rows(job.indices, job.out, job.values) ? 0.3 : 4;
    for_ranges(threads, shape[0] * shape[2], 16, cycles * shape[1], lines, &job);
    return PK_OK;
}

static void assign_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    scatter_lines(ASSIGN, context, begin, end);
}

static pk_status scatter(const pk_scatter_args *args) {
    const scatter_job job = {args->out, args->indices, args->values};
    const int64_t low = args->from_end ? -args->out->shape[1] : 0;
    return check_and_scatter(job, low, assign_lines, args->threads, args->fault);
}

static pk_status scatter_add(const pk_gather_grad_args *args, range_task *lines) {
    const scatter_job job = {args->dx, args->indices, args->g};
    return check_and_scatter(job, -args->dx->shape[1], lines, args->threads, args->fault);
}

static void add_float_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    scatter_lines(ADD_FLOATS, context, begin, end);
}

static pk_status add_floats(const pk_gather_grad_args *args) {
    return scatter_add(args, add_float_lines);
}

PK_KERNEL(gather, gather)
PK_KERNEL(scatter, scatter)
PK_KERNEL(gather_grad, add_floats)

#if PK_ONCE_PER_ISA
static void add_integer_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    scatter_lines(ADD_INTEGERS, context, begin, end);
}

static pk_status add_integers(const pk_gather_grad_args *args) {
    return scatter_add(args, add_integer_lines);
}

PK_INT64_KERNEL(gather, gather)
PK_INT64_KERNEL(scatter, scatter)
PK_INT64_KERNEL(gather_grad, add_integers)
#endif
