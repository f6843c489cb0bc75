/* Compares the ranges of bytes that calls read and write. */
#include "footprint.h"

static pk_span span_of(const pk_tensor *t, bool written) {
    if (!t->data || !pk_size(t)) return (pk_span){0};
    const int64_t itemsize = (int64_t)pk_itemsize(t->dtype);
    pk_span all = {(uintptr_t)t->data, (uintptr_t)t->data + itemsize, written};
    for (int d = 0; d < t->rank; d++) {
        const int64_t reach = (t->shape[d] - 1) * t->strides[d] * itemsize;
        *(reach < 0 ? &all.start : &all.end) += reach;
    }
    return all;
}

static bool collide(const pk_span *a, const pk_span *b) {
    return (a->written || b->written) && a->start < b->end && b->start < a->end;
}

bool pk_footprint_add(pk_footprint *footprint, const pk_call *call, size_t scratch_bytes) {
    if (footprint->count + call->n_out + call->n_in >= PK_MAX_SPANS) return false;
    pk_span *const first = footprint->spans + footprint->count, *end = first;
    const uintptr_t scratch = (uintptr_t)call->scratch;
    if (scratch_bytes) *end++ = (pk_span){scratch, scratch + scratch_bytes, true};
    for (int i = 0; i < call->n_out; i++) *end++ = span_of(&call->out[i], true);
    for (int i = 0; i < call->n_in; i++) *end++ = span_of(&call->in[i], false);
    for (const pk_span *own = first; own < end; own++)
        for (const pk_span *earlier = footprint->spans; earlier < first; earlier++)
            if (collide(own, earlier)) return false;
    footprint->count = (int)(end - footprint->spans);
    return true;
}
