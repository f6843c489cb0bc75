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

/* How the windows of a convolution or a pooling lie along one axis. */
typedef struct {
    int64_t stride, padding, dilation; /* the padding before the first element */
} window_steps;

/* From the arguments of any such kernel. */
#define WINDOW_H(args) ((window_steps){(args)->stride_h, (args)->top, (args)->dilation_h})
#define WINDOW_W(args) ((window_steps){(args)->stride_w, (args)->left, (args)->dilation_w})

/* interleaved[i * width + p] = element i of plane p, or zero past the last plane. `width` is a
 * multiple of LANES. */
#define interleave PK_SYMBOL(interleave)
void interleave(real *interleaved, int width, planes from);

#define deinterleave PK_SYMBOL(deinterleave)
void deinterleave(planes to, const real *interleaved, int width);

#endif
