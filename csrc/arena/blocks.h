/* What allocation by handle, in blocks.c, shares with allocation by address, in malloc.c. */
#ifndef PA_BLOCKS_H
#define PA_BLOCKS_H

#include "internal.h"

static inline size_t rounded(const pa_arena *a, size_t nbytes) {
    size_t mask = ((size_t)1 << a->shift) - 1;
    return ((nbytes - (nbytes != 0)) | mask) + 1;
}

static inline void count_live(pa_arena *a, size_t size) {
    a->stats.live_bytes += size;
    if (a->stats.live_bytes > a->stats.live_high_water)
        a->stats.live_high_water = a->stats.live_bytes;
}

static inline void count_touched(pa_arena *a, size_t offset, size_t end) {
    if (offset < a->warm_start || end > a->warm_end) pa_warm_up(a, offset, end);
}

/* Makes a span a live block with a new id. */
static inline void init_block(pa_arena *a, span *s, unsigned flags, uint32_t label) {
    s->id = ++a->stats.allocs;
    s->epoch = atomic_load_explicit(&a->epoch, memory_order_relaxed);
    s->label = label;
    s->state = LIVE;
    s->flags = (uint8_t)flags;
    s->abandoned = false;
    count_live(a, s->size);
}

static inline pa_block block_in(const pa_arena *a, const span *s) {
    return (pa_block){{s->id, (uint32_t)(s - a->spans)}, a->base + s->offset, s->size};
}

/* Gives AddressSanitizer the bytes that were asked for, and not the padding after them. */
static inline void track_request(const pa_arena *a, char *start, size_t nbytes, size_t size) {
    if (a->config.fill) return;
    TRACK_DEAD(start, size);
    TRACK_LIVE(start, nbytes);
}

/* The slow path, for any allocation. It is called with the lock held, and releases it. */
pa_status pa_alloc_and_unlock(pa_arena *a, size_t nbytes, unsigned options, uint32_t label,
                              pa_block *out);

#endif
