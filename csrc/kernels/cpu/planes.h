/* Images are planes, one a channel. Their kernels work on cells, in which a pixel has one lane for
 * each of several planes, so that no stride, width or window stands in the way of a vector. */
#ifndef PK_PLANES_H
#define PK_PLANES_H

#include "ranges.h"
#include "vec.h"

/* `count` runs of `length` elements, which start `step` apart. */
typedef struct {
    real *data;
    int64_t step, count, length;
} planes;

/* cells[i * width + p] = element i of plane p, or zero past the last plane. LANES divides width. */
#define interleave PK_SYMBOL(interleave)
void interleave(real *cells, int width, planes from);

#define deinterleave PK_SYMBOL(deinterleave)
void deinterleave(planes to, const real *cells, int width);

static inline int64_t at_least(int64_t value, int64_t limit) {
    return value > limit ? value : limit;
}

static inline int64_t ceil_div(int64_t count, int64_t group) {
    return groups_of(group, count);
}

#endif
