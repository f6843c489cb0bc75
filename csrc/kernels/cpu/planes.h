/* An image is stored as one plane for each channel. Its kernels work on an interleaved
 * (channels-last) copy, in which a pixel is a vector with one lane for each of several planes. Any
 * stride, width or window then vectorises. */
#ifndef PK_PLANES_H
#define PK_PLANES_H

#include "ranges.h"
#include "vec.h"

/* `count` runs of `length` elements, which start `step` apart. */
typedef struct {
    real *data;
    int64_t step, count, length;
} planes;

/* interleaved[i * width + p] = element i of plane p, or zero past the last plane. `width` is a
 * multiple of LANES. */
#define interleave PK_SYMBOL(interleave)
void interleave(real *interleaved, int width, planes from);

#define deinterleave PK_SYMBOL(deinterleave)
void deinterleave(planes to, const real *interleaved, int width);

#endif
