/* A bump allocator over a kernel's scratch. With a NULL base it only counts bytes, so one function
 * can both size the scratch before a call and lay it out during the call. */
#ifndef PK_SCRATCH_H
#define PK_SCRATCH_H

#include "real.h"

typedef struct {
    char *base;
    size_t used;
} scratch_allocator;

/* Every allocation is a whole number of cache lines, so it is aligned for any vector, and two
 * threads' allocations never share a line. */
static inline void *scratch_alloc(scratch_allocator *s, int64_t count, size_t size) {
    void *start = s->base ? s->base + s->used : NULL;
    s->used += ((size_t)count * size + CACHE_LINE_BYTES - 1) & -(size_t)CACHE_LINE_BYTES;
    return start;
}

/* An allocator over one thread's part of `base`, where each thread has `bytes_each`. */
static inline scratch_allocator scratch_of_thread(void *base, size_t bytes_each, int worker) {
    return (scratch_allocator){base, bytes_each * (size_t)worker};
}

#endif
