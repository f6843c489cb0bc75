/* Gather, and its gradient scatter-add, along the middle axis of (outer, n, inner). */
#include <string.h>

#include "ranges.h"

static inline int64_t offset_of(const pk_tensor *t, int64_t outer, int64_t at, int64_t inner) {
    return outer * t->strides[0] + at * t->strides[1] + inner * t->strides[2];
}

static inline int64_t index_at(const pk_tensor *indices, int64_t outer, int64_t at, int64_t inner) {
    return ((const int64_t *)indices->data)[offset_of(indices, outer, at, inner)];
}

static bool check_indices(const pk_tensor *indices, int64_t n, pk_fault *fault) {
    for (int64_t outer = 0; outer < indices->shape[0]; outer++)
        for (int64_t at = 0; at < indices->shape[1]; at++)
            for (int64_t inner = 0; inner < indices->shape[2]; inner++) {
                int64_t index = index_at(indices, outer, at, inner);
                if (index < -n || index >= n) {
                    *fault = (pk_fault){index, n};
                    return false;
                }
            }
    return true;
}

/* A row is one (outer, j) pair of the indices. `size`, the bytes in an element, is a constant. */
PK_INLINE void gather_rows(const pk_gather_args *args, int64_t begin, int64_t end, int64_t size) {
    const pk_tensor indices = *args->indices, x = *args->x;
    const int64_t picks = indices.shape[1], width = indices.shape[2];
    char *out = (char *)args->out->data + begin * width * size;
    int64_t outer = begin / picks, at = begin % picks;
    for (int64_t row = begin; row < end; row++) {
        for (int64_t inner = 0; inner < width; inner++, out += size) {
            int64_t index = index_at(&indices, outer, at, inner);
            if (index < 0) index += x.shape[1];
            memcpy(out, (const char *)x.data + offset_of(&x, outer, index, inner) * size, size);
        }
        if (++at == picks) at = 0, outer++;
    }
}

static pk_status check_and_gather(const pk_gather_args *args, range_task *rows) {
    const int64_t *shape = args->indices->shape;
    if (pk_size(args->indices) == 0) return PK_OK;
    if (!check_indices(args->indices, args->x->shape[1], args->fault)) return PK_BAD_INDEX;
    for_ranges(args->threads, shape[0] * shape[1], 16, 3.0 * shape[2], rows, args);
    return PK_OK;
}

static void gather_float_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    gather_rows(context, begin, end, sizeof(element));
}

static pk_status gather(const pk_gather_args *args) {
    return check_and_gather(args, gather_float_rows);
}

PK_KERNEL(gather, gather)

#if PK_ONCE_PER_ISA
static void gather_integer_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    gather_rows(context, begin, end, sizeof(int64_t));
}

static pk_status gather_integers(const pk_gather_args *args) {
    return check_and_gather(args, gather_integer_rows);
}

PK_INT64_KERNEL(gather, gather_integers)
#endif

/* A line is one (outer, inner) pair. Each belongs to one thread, so repeated indices add in order
 * and with no race. */
static void add_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_gather_grad_args *args = context;
    const pk_tensor indices = *args->indices, g = *args->g;
    const int64_t n = args->dx->shape[1], width = indices.shape[2];
    for (int64_t outer = begin / width; outer * width < end; outer++) {
        element *dx = (element *)args->dx->data + outer * n * width;
        int64_t first = imax(begin - outer * width, 0);
        int64_t last = imin(end - outer * width, width);
        for (int64_t at = 0; at < indices.shape[1]; at++)
            for (int64_t inner = first; inner < last; inner++) {
                int64_t index = index_at(&indices, outer, at, inner);
                if (index < 0) index += n;
                const element *term = (const element *)g.data + offset_of(&g, outer, at, inner);
                pk_add_to(dx + index * width + inner, pk_load(term));
            }
    }
}

static pk_status gather_grad(const pk_gather_grad_args *args) {
    const int64_t *shape = args->indices->shape;
    if (pk_size(args->indices) == 0) return PK_OK;
    if (!check_indices(args->indices, args->dx->shape[1], args->fault)) return PK_BAD_INDEX;
    for_ranges(args->threads, shape[0] * shape[2], 16, 4.0 * shape[1], add_lines, args);
    return PK_OK;
}

PK_KERNEL(gather_grad, gather_grad)
