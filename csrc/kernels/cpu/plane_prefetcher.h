/* A tile of an image lies in more planes than a CPU's own prefetcher can follow. So while a kernel
 * works on one tile, it fetches the next into L2. The kernel calls prefetch_turn at intervals,
 * and each turn takes a few steps of PREFETCH_STEP_BYTES. */
#ifndef PK_PLANE_PREFETCHER_H
#define PK_PLANE_PREFETCHER_H

#include "planes.h"
#include "prefetch.h"

enum { MAX_PREFETCH_REGIONS = 48, PREFETCH_STEP_BYTES = 4 * CACHE_LINE_BYTES };

struct plane_prefetcher {
    uintptr_t at, end; /* the rest of the current plane */
    planes *now, *last;
    double steps, work; /* the steps that all regions take, and the work to spread them over */
    planes regions[MAX_PREFETCH_REGIONS];
};

static inline void prefetch_begin(plane_prefetcher *f, double work) {
    f->at = f->end = 0, f->now = f->last = f->regions, f->steps = 0, f->work = work;
}

/* Adds these planes in each of `images` images, as far as there is room. */
static inline void prefetch_add(plane_prefetcher *f, planes p, int64_t images, int64_t image_step) {
    if (p.length <= 0 || p.count <= 0) return;
    if (p.length == p.step) p.length *= p.count, p.count = 1;
    if (p.length == image_step) p.length *= images, images = 1;
    const bool aligned = ((uintptr_t)p.data / sizeof(real) | p.step) % LINE_REALS == 0;
    const int64_t bytes = (p.length + (aligned ? 0 : LINE_REALS - 1)) * (int64_t)sizeof(real);
    for (; images > 0 && f->last < f->regions + MAX_PREFETCH_REGIONS; images--) {
        *f->last++ = p;
        f->steps += (double)(p.count * ceil_div(bytes, PREFETCH_STEP_BYTES));
        p.data += image_step;
    }
}

/* How many steps a turn must take, if the kernel does this much `work` between two turns. */
static inline int64_t prefetch_pace(const plane_prefetcher *f, int64_t work) {
    return (int64_t)(f->steps * (double)work / f->work) + 1;
}

PK_INLINE void prefetch_turn(plane_prefetcher *f, int64_t steps) {
    uintptr_t at = f->at;
    for (; steps > 0; steps--, at += PREFETCH_STEP_BYTES) {
        if (__builtin_expect(at >= f->end, false)) {
            planes *p = f->now;
            if (p == f->last) break;
            at = (uintptr_t)p->data & -(uintptr_t)CACHE_LINE_BYTES;
            f->end = (uintptr_t)(p->data + p->length);
            p->data += p->step;
            if (--p->count == 0) f->now++;
        }
        UNROLLED for (int line = 0; line < PREFETCH_STEP_BYTES; line += CACHE_LINE_BYTES)
            prefetch_to_l2((void *)(at + line));
    }
    f->at = at;
}

#endif
