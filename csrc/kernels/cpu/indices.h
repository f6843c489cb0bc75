/* For the kernels that follow indices along the middle axis of (outer, n, inner). Where an index is
 * broadcast along `inner`, they move a whole row for it, and an embedding is that case. */
#ifndef PK_INDICES_H
#define PK_INDICES_H

#include "lines.h"
#include "prefetch.h"
#include "runs.h"

/* The int64 kernels are compiled with the float64 ones, and share their code that only copies. */
_Static_assert(!PK_ONCE_PER_ISA || sizeof(real) == sizeof(int64_t), "an int64 moves as a real");

/* Whether all lie in [low, n). If not, `fault` gets the first that does not. There must be at least
 * one. */
#define check_indices PK_SYMBOL(check_indices)
bool check_indices(const pk_tensor *indices, int64_t low, int64_t n, int threads, pk_fault *fault);

static inline int64_t index_at(const pk_tensor *indices, int64_t outer, int64_t at, int64_t inner) {
    return ((const int64_t *)indices->data)[offset_of(indices, outer, at, inner)];
}

PK_INLINE pk_floats elements_at(const pk_tensor *t, int64_t outer, int64_t at, int64_t inner) {
    return pk_floats_from(floats_of(t), offset_of(t, outer, at < 0 ? at + t->shape[1] : at, inner));
}

PK_INLINE int64_t row_offset(const pk_tensor *t, int64_t index) {
    return (index < 0 ? index + t->shape[1] : index) * t->strides[1];
}

/* A copy of `t`. Where `may_be_narrow` is a constant false, its elements need no test of dtype. */
PK_INLINE pk_tensor with_dtype_known(const pk_tensor *t, bool may_be_narrow) {
    pk_tensor copy = *t;
    if (!may_be_narrow) copy.dtype = PK_REAL;
    return copy;
}

static inline bool either_narrow(const pk_tensor *a, const pk_tensor *b) {
    return pk_is_narrow(floats_of(a)) || pk_is_narrow(floats_of(b));
}

static inline bool moves_rows(const pk_tensor *indices, const pk_tensor *to,
                              const pk_tensor *from) {
    return indices->shape[2] > 1 && indices->strides[2] == 0 && to->strides[2] == 1 &&
           from->strides[2] == 1;
}

/* A contiguous (rows, width) as (1, rows, width). */
static inline pk_tensor as_one_table(const pk_tensor *t) {
    return (pk_tensor){t->data, t->dtype, 3, {1, t->shape[0], t->shape[1]}, {0, t->shape[1], 1}};
}

/* Ids (n,) as indices that are broadcast along rows of `width`. */
static inline pk_tensor for_each_column(const pk_tensor *ids, int64_t width) {
    return (pk_tensor){ids->data, ids->dtype, 3, {1, ids->shape[0], width}, {0, 1, 0}};
}

/* The CPU cannot foresee which row of a large table comes next, so it is prefetched early. */
enum { ROWS_AHEAD = 8 };

static inline bool exceeds_cache(const pk_tensor *table) {
    return table->shape[1] * table->shape[2] * sizeof(real) > 1 << 20;
}

/* The CPU's own prefetcher takes over after the first few cache lines. */
PK_INLINE void prefetch_row(pk_floats row, int64_t width) {
    for (int64_t i = 0; i < imin(width, 4 * LINE_REALS); i += LINE_REALS)
        prefetch_to_read(pk_floats_from(row, i).data);
}

#endif
