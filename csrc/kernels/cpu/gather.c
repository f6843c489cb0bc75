/* Picks and adds along the middle axis of (outer, n, inner). A "line" is one (outer, inner) pair.
 */
#include <string.h>

#include "ranges.h"
#include "real.h"

static inline int64_t offset_of(const pk_tensor *t, int64_t outer, int64_t at, int64_t inner) {
    return outer * t->strides[0] + at * t->strides[1] + inner * t->strides[2];
}

static inline int64_t index_at(const pk_tensor *indices, int64_t outer, int64_t at, int64_t inner) {
    return ((const int64_t *)indices->data)[offset_of(indices, outer, at, inner)];
}

static bool indices_fit(const pk_call *call, int64_t n) {
    const pk_tensor *indices = &call->in[0];
    for (int64_t outer = 0; outer < indices->shape[0]; outer++)
        for (int64_t at = 0; at < indices->shape[1]; at++)
            for (int64_t inner = 0; inner < indices->shape[2]; inner++) {
                int64_t index = index_at(indices, outer, at, inner);
                if (index < -n || index >= n) {
                    *call->fault = (pk_fault){index, n};
                    return false;
                }
            }
    return true;
}

static void pick_rows(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const pk_tensor indices = call->in[0], x = call->in[1];
    const int64_t picks = indices.shape[1], width = indices.shape[2];
    real *out = (real *)call->out[0].data + begin * width;
    int64_t outer = begin / picks, at = begin % picks;
    for (int64_t row = begin; row < end; row++) {
        for (int64_t inner = 0; inner < width; inner++) {
            int64_t index = index_at(&indices, outer, at, inner);
            if (index < 0) index += x.shape[1];
            /* As bytes, since the float64 build also moves int64. */
            memcpy(out++, (const real *)x.data + offset_of(&x, outer, index, inner), sizeof(real));
        }
        if (++at == picks) at = 0, outer++;
    }
}

static pk_status gather(const pk_call *call) {
    const int64_t *shape = call->in[0].shape;
    if (pk_size(&call->in[0]) == 0) return PK_OK;
    if (!indices_fit(call, call->in[1].shape[1])) return PK_BAD_INDEX;
    for_ranges(call->threads, shape[0] * shape[1], 16, 3.0 * shape[2], pick_rows, call);
    return PK_OK;
}

/* Threads share out whole lines, so repeated indices add in order and with no race. */
static void add_lines(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const pk_call *call = context;
    const pk_tensor indices = call->in[0], g = call->in[1];
    const int64_t n = call->out[0].shape[1], width = indices.shape[2];
    for (int64_t outer = begin / width; outer * width < end; outer++) {
        real *dx = (real *)call->out[0].data + outer * n * width;
        int64_t first = imax(begin - outer * width, 0);
        int64_t last = imin(end - outer * width, width);
        for (int64_t at = 0; at < indices.shape[1]; at++)
            for (int64_t inner = first; inner < last; inner++) {
                int64_t index = index_at(&indices, outer, at, inner);
                if (index < 0) index += n;
                dx[index * width + inner] +=
                    ((const real *)g.data)[offset_of(&g, outer, at, inner)];
            }
    }
}

static pk_status gather_grad(const pk_call *call) {
    const int64_t *shape = call->in[0].shape;
    if (pk_size(&call->in[0]) == 0) return PK_OK;
    if (!indices_fit(call, call->out[0].shape[1])) return PK_BAD_INDEX;
    for_ranges(call->threads, shape[0] * shape[2], 16, 4.0 * shape[1], add_lines, call);
    return PK_OK;
}

const pk_kernel PK_SYMBOL(gather) = {gather, NULL};
const pk_kernel PK_SYMBOL(gather_grad) = {gather_grad, NULL};
