/* Sums, maxima and minima of int64. They are exact in any order, and a sum wraps, as in NumPy. */
#include "ranges.h"

#if PK_ONCE_PER_ISA
static void reduce_range(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_reduce_args *args = context;
    const int64_t *x = args->x->data, *shape = args->x->shape, *strides = args->x->strides;
    const pk_reduce_kind kind = args->kind;
    for (int64_t at = begin; at < end; at++) {
        int64_t first = at / shape[2] * strides[0] + at % shape[2] * strides[2];
        int64_t result = kind == PK_REDUCE_SUM ? 0 : kind == PK_REDUCE_MAX ? INT64_MIN : INT64_MAX;
        for (int64_t i = 0; i < shape[1]; i++) {
            int64_t value = x[first + i * strides[1]];
            if (kind == PK_REDUCE_SUM) result = (int64_t)((uint64_t)result + (uint64_t)value);
            if (kind == PK_REDUCE_MAX) result = imax(result, value);
            if (kind == PK_REDUCE_MIN) result = imin(result, value);
        }
        ((int64_t *)args->out->data)[at] = result;
    }
}

static pk_status reduce_integers(const pk_reduce_args *args) {
    const int64_t *shape = args->x->shape;
    for_ranges(args->threads, shape[0] * shape[2], 8, shape[1], reduce_range, args);
    return PK_OK;
}

PK_INT64_KERNEL(reduce, reduce_integers)
#endif
