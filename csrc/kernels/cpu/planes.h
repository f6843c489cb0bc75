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

/* The functions below advance a prefetcher as they go, unless it is NULL. For its pace, transposing
 * a vector counts as TRANSPOSE_WORK multiply-adds. */
typedef struct plane_prefetcher plane_prefetcher;
enum { TRANSPOSE_WORK = 6 };

/* interleaved[i * width + p] = element i of plane p, but `gap` reals are skipped after every `cols`
 * elements. Whole vectors are written, with zeros past the last plane.
 *
 * The planes go by address. To pass them by value, a compiler copies them with wide loads, which
 * wait for every earlier store that has missed the cache. */
#define interleave_rows PK_SYMBOL(interleave_rows)
void interleave_rows(real *interleaved, int64_t width, const planes *from, int64_t cols,
                     int64_t gap, plane_prefetcher *upcoming);

static inline void interleave(real *interleaved, int64_t width, planes from,
                              plane_prefetcher *upcoming) {
    interleave_rows(interleaved, width, &from, from.length, 0, upcoming);
}

/* The reverse of `interleave`. */
#define deinterleave_into PK_SYMBOL(deinterleave_into)
void deinterleave_into(const planes *to, const real *interleaved, int64_t width,
                       plane_prefetcher *upcoming);

static inline void deinterleave(planes to, const real *interleaved, int64_t width,
                                plane_prefetcher *upcoming) {
    deinterleave_into(&to, interleaved, width, upcoming);
}

#endif
