/* Gather, scatter and scatter-add, along the middle axis of (outer, n, inner). Where an index is
 * broadcast along `inner`, they move a whole row for it. */
#include "lines.h"
#include "runs.h"

/* The int64 kernels are compiled with the float64 ones, and share their code that only copies. */
_Static_assert(!PK_ONCE_PER_ISA || sizeof(real) == sizeof(int64_t), "an int64 moves as a real");

static inline int64_t index_at(const pk_tensor *indices, int64_t outer, int64_t at, int64_t inner) {
    return ((const int64_t *)indices->data)[offset_of(indices, outer, at, inner)];
}

PK_INLINE pk_floats elements_at(const pk_tensor *t, int64_t outer, int64_t at, int64_t inner) {
    return pk_floats_from(floats_of(t), offset_of(t, outer, at < 0 ? at + t->shape[1] : at, inner));
}

/* A copy of `t`. Where `may_be_narrow` is a constant false, its elements need no test of dtype. */
PK_INLINE pk_tensor with_dtype_known(const pk_tensor *t, bool may_be_narrow) {
    pk_tensor copy = *t;
    if (!may_be_narrow) copy.dtype = PK_REAL;
    return copy;
}

static bool either_narrow(const pk_tensor *a, const pk_tensor *b) {
    return pk_is_narrow(floats_of(a)) || pk_is_narrow(floats_of(b));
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
PK_INLINE void gather_rows_of(int64_t width, bool narrow, const pk_gather_args *args, int64_t begin,
                              int64_t end) {
    const pk_tensor indices = *args->indices, x = with_dtype_known(args->x, narrow);
    const int64_t picks = indices.shape[1];
    const bool whole = width > 1 && moves_rows(&indices, args->out, &x);
    const pk_floats out = narrow ? floats_of(args->out) : reals_at(args->out->data);
    for (int64_t outer = begin / picks; outer * picks < end; outer++) {
        const int64_t last = imin(end - outer * picks, picks);
        for (int64_t at = imax(begin - outer * picks, 0); at < last; at++)
            for (int64_t inner = 0; inner < width; inner++) {
                const pk_floats to = pk_floats_from(out, (outer * picks + at) * width + inner);
                const pk_floats from =
                    elements_at(&x, outer, index_at(&indices, outer, at, inner), inner);
                if (whole) {
                    move_floats(to, from, width);
                    break;
                }
                move_floats(to, from, 1);
            }
    }
}

static void gather_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_gather_args *args = context;
    if (either_narrow(args->out, args->x))
        gather_rows_of(args->indices->shape[2], true, args, begin, end);
    else if (args->indices->shape[2] == 1)
        gather_rows_of(1, false, args, begin, end);
    else
        gather_rows_of(args->indices->shape[2], false, args, begin, end);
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

PK_INLINE void put(scatter_kind kind, pk_floats to, pk_floats from, int64_t count) {
    if (kind == ASSIGN) move_floats(to, from, count);
    if (kind == ADD_FLOATS) add_floats(to.data, from, count);
    if (kind == ADD_INTEGERS) /* unsigned, so that an overflow wraps */
        for (int64_t i = 0; i < count; i++) ((uint64_t *)to.data)[i] += ((uint64_t *)from.data)[i];
}

typedef struct {
    const pk_tensor *out, *indices, *values;
} scatter_job;

/* Each line belongs to one thread, so repeated indices write in order and with no race. */
PK_INLINE void scatter_lines_of(scatter_kind kind, bool narrow, const scatter_job *job,
                                int64_t begin, int64_t end) {
    const pk_tensor out = with_dtype_known(job->out, narrow), indices = *job->indices;
    const pk_tensor values = with_dtype_known(job->values, narrow);
    const bool whole = moves_rows(&indices, &out, &values);
    for (line_group lines; begin < end; begin += lines.count) {
        lines = line_group_at(begin, end, indices.shape[2], INT64_MAX);
        if (lines.count == 1) {
            for (int64_t at = 0; at < indices.shape[1]; at++) {
                const int64_t index = index_at(&indices, lines.outer, at, lines.inner);
                put(kind, elements_at(&out, lines.outer, index, lines.inner),
                    elements_at(&values, lines.outer, at, lines.inner), 1);
            }
            continue;
        }
        for (int64_t at = 0; at < indices.shape[1]; at++)
            for (int64_t inner = lines.inner; inner < lines.inner + lines.count; inner++) {
                const int64_t index = index_at(&indices, lines.outer, at, inner);
                const pk_floats to = elements_at(&out, lines.outer, index, inner);
                const pk_floats from = elements_at(&values, lines.outer, at, inner);
                if (whole) {
                    put(kind, to, from, lines.count);
                    break;
                }
                put(kind, to, from, 1);
            }
    }
}

PK_INLINE void scatter_lines(scatter_kind kind, const scatter_job *job, int64_t begin,
                             int64_t end) {
    if (either_narrow(job->out, job->values))
        scatter_lines_of(kind, true, job, begin, end);
    else
        scatter_lines_of(kind, false, job, begin, end);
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

static pk_status scatter_floats(const pk_gather_grad_args *args) {
    return scatter_add(args, add_float_lines);
}

PK_KERNEL(gather, gather)
PK_KERNEL(scatter, scatter)
PK_KERNEL(gather_grad, scatter_floats)

#if PK_ONCE_PER_ISA
static void add_integer_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    scatter_lines(ADD_INTEGERS, context, begin, end);
}

static pk_status scatter_integers(const pk_gather_grad_args *args) {
    return scatter_add(args, add_integer_lines);
}

PK_INT64_KERNEL(gather, gather)
PK_INT64_KERNEL(scatter, scatter)
PK_INT64_KERNEL(gather_grad, scatter_integers)
#endif
