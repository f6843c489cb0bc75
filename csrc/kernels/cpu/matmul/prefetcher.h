/* While the micro-kernel works on one block of a matmul, this fetches the next into L2. */
#ifndef PK_MATMUL_PREFETCHER_H
#define PK_MATMUL_PREFETCHER_H

#include "cpu/prefetch.h"

/* Memory that a later block needs: `runs` runs of `run_bytes`, which start `spacing` apart. */
typedef struct {
    uintptr_t run; /* the address of the next run */
    int64_t runs, run_bytes, spacing;
} prefetch_region;

/* Prefetches the regions from `now` to `last`, none of them empty, a few cache lines at a time. */
typedef struct {
    uintptr_t at, end; /* the rest of the current run */
    prefetch_region *now, *last;
    int lines_per_interval; /* for every PREFETCH_INTERVAL terms; 0 once there are none left */
} prefetcher;

PK_INLINE void prefetch_some(prefetcher *p) {
    uintptr_t at = p->at;
    for (int lines = p->lines_per_interval; lines > 0; lines--, at += CACHE_LINE_BYTES) {
        if (at >= p->end) {
            if (!p->now->runs && p->now++ == p->last) {
                p->lines_per_interval = 0;
                return;
            }
            at = p->now->run & -(uintptr_t)CACHE_LINE_BYTES;
            p->end = p->now->run + p->now->run_bytes;
            p->now->run += p->now->spacing, p->now->runs--;
        }
        prefetch_to_l2((void *)at);
    }
    p->at = at;
}

#endif
