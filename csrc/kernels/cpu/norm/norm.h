/* What the forward and backward passes of a norm share. */
#ifndef PK_NORM_H
#define PK_NORM_H

#include "cpu/prefetch.h"
#include "cpu/row_batches.h"
#include "cpu/storage.h"

enum { GROUP_ROWS = PK_NORM_GROUP_ROWS, BLOCK_ROWS = PK_NORM_BLOCK_ROWS };

/* This many rows are summed side by side, so that four chains of additions overlap. */
enum { SIDE_BY_SIDE = (GROUP_ROWS + VECS_IN_SUM - 1) / VECS_IN_SUM };
#define EACH_SUM(k) UNROLLED for (int k = 0; k < SIDE_BY_SIDE; k++)

/* Whether these rows may be outside this core's caches, as x is large or threads share it. */
static inline bool may_be_uncached(const pk_tensor *x, int64_t begin, int64_t end) {
    return pk_size(x) > CACHED_ELEMENTS || end - begin < x->shape[0];
}

/* Prefetches the start of the rows from `begin` to `end`. A batch reads or writes each operand in
 * only some of its steps, and the hardware would fetch nothing during the others. */
static OUT_OF_LINE void prefetch_rows(const pk_tensor *t, int64_t begin, int64_t end,
                                      bool to_write) {
    const int64_t n = t->shape[1], size = pk_itemsize(t->dtype);
    if (t->data && begin < end)
        prefetch_bytes((char *)t->data + begin * n * size,
                       imin((end - begin) * n, BATCH_ELEMENTS) * size, to_write);
}

#endif
