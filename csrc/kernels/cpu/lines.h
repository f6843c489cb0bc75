/* For kernels that work along the middle axis of (outer, n, inner). A line is one (outer, inner)
 * pair, and lines are numbered in row-major order. */
#ifndef PK_LINES_H
#define PK_LINES_H

#include "ranges.h"

static inline int64_t offset_of(const pk_tensor *t, int64_t outer, int64_t at, int64_t inner) {
    return outer * t->strides[0] + at * t->strides[1] + inner * t->strides[2];
}

/* Lines that lie side by side: `count` of them, from (outer, inner). */
typedef struct {
    int64_t outer, inner, count;
} line_group;

/* The longest group of at most `most` lines that starts at line `begin` and ends by line `end`. */
static inline line_group line_group_at(int64_t begin, int64_t end, int64_t width, int64_t most) {
    const int64_t inner = begin % width;
    return (line_group){begin / width, inner, imin(imin(end - begin, width - inner), most)};
}

#endif
