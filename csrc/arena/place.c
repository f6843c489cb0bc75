/* Placement: a well-fitting hole if there is one, else a bump of the offset. Holes sit in
 * segregated bins under two levels of bitmaps, as in TLSF. A search takes constant time unless it
 * has to flush the cache, or the arena is full. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_SPANS = 256, NEAR_FIT_TRIES = 4 };

bool pa_grow_spans(pa_arena *a) {
    uint32_t old = a->span_count;
    if (old >= MAX_SPANS) return false;
    uint32_t count = old ? 2 * old : FIRST_SPANS;
    span *spans = aligned_alloc(sizeof(span), count * sizeof(span));
    if (!spans) return false;
    if (old) memcpy(spans, a->spans, old * sizeof(span));
    memset(spans + old, 0, (count - old) * sizeof(span));
    for (uint32_t slot = count - 1; slot >= old && slot > 0; slot--) {
        spans[slot].next = a->spare;
        a->spare = slot;
    }
    free(a->spans);
    a->spans = spans;
    a->span_count = count;
    return true;
}

unsigned pa_bin_of(const pa_arena *a, size_t size) {
    size_t units = size >> a->shift;
    unsigned coarseness = 63 - (unsigned)__builtin_clzll(units | BINS_PER_LEVEL) - BIN_BITS;
    return (coarseness << BIN_BITS) + (unsigned)(units >> coarseness);
}

static inline void bin_insert(pa_arena *a, uint32_t slot) {
    span *s = &a->spans[slot];
    unsigned bin = pa_bin_of(a, s->size);
    s->state = HOLE;
    s->bin = (uint16_t)bin;
    s->prev = 0;
    s->next = a->bins[bin];
    a->spans[s->next].prev = slot;
    a->bins[bin] = slot;
    a->bin_map[bin >> BIN_BITS] |= 1u << bin % BINS_PER_LEVEL;
    a->level_map |= (uint64_t)1 << (bin >> BIN_BITS);
}

static inline void bin_remove(pa_arena *a, const span *s) {
    a->spans[s->next].prev = s->prev;
    if (s->prev) {
        a->spans[s->prev].next = s->next;
        return;
    }
    a->bins[s->bin] = s->next;
    if (s->next) return;
    unsigned level = s->bin >> BIN_BITS;
    a->bin_map[level] &= ~(1u << s->bin % BINS_PER_LEVEL);
    if (!a->bin_map[level]) a->level_map &= ~((uint64_t)1 << level);
}

/* Loops repeat their sizes, so look for a fit in the request's own bin, where only some holes are
 * large enough, before the next bin up, where all are. Returns 0 if there is none. */
static inline uint32_t find_hole(const pa_arena *a, size_t size, uint32_t tries) {
    if (!a->level_map) return 0;
    unsigned bin = pa_bin_of(a, size), level = bin >> BIN_BITS;
    for (uint32_t slot = a->bins[bin]; slot && tries; slot = a->spans[slot].next, tries--)
        if (a->spans[slot].size >= size) return slot;

    uint32_t larger = a->bin_map[level] & (~1u << bin % BINS_PER_LEVEL);
    if (!larger) {
        uint64_t levels = a->level_map & (~(uint64_t)1 << level);
        if (!levels) return 0;
        level = (unsigned)__builtin_ctzll(levels);
        larger = a->bin_map[level];
    }
    return a->bins[(level << BIN_BITS) + (unsigned)__builtin_ctz(larger)];
}

static inline void split_hole(pa_arena *a, uint32_t slot, size_t size) {
    span *s = &a->spans[slot];
    bin_remove(a, s);
    if (s->size == size) return;
    bin_insert(a, insert_span(a, slot, s->above, s->offset + size, s->size - size));
    s->size = size;
}

static inline void raise_offset(pa_arena *a, size_t offset) {
    a->stats.offset = offset;
    if (offset > a->stats.high_water) a->stats.high_water = offset;
}

/* Cached blocks may push the high water an eighth past the most bytes ever live, and no further. */
static inline bool may_bump_past_cache(const pa_arena *a, size_t size) {
    const pa_stats *stats = &a->stats;
    size_t end = stats->offset + size, peak = stats->live_high_water;
    return end <= stats->high_water || end <= peak + peak / 8;
}

pa_status pa_place(pa_arena *a, size_t size, uint32_t *slot) {
    if (UNLIKELY(!a->spare) && !pa_grow_spans(a)) return PA_NO_MEMORY;
    uint32_t hole = find_hole(a, size, NEAR_FIT_TRIES);
    if (!hole && UNLIKELY(!may_bump_past_cache(a, size))) {
        pa_flush_cache(a);
        hole = find_hole(a, size, NEAR_FIT_TRIES);
    }
    if (!hole && UNLIKELY(!has_room(a, size))) {
        /* Before refusing, merge the cache and search the whole bin. */
        pa_flush_cache(a);
        hole = find_hole(a, size, UINT32_MAX);
        if (!hole && !has_room(a, size)) return PA_EXHAUSTED;
    }
    if (hole) {
        split_hole(a, hole, size);
        *slot = hole;
    } else {
        *slot = insert_span(a, a->spans[0].below, 0, a->stats.offset, size);
        raise_offset(a, a->stats.offset + size);
    }
    return PA_OK;
}

uint32_t pa_free_span(pa_arena *a, uint32_t slot) {
    span *s = &a->spans[slot], *below = &a->spans[s->below], *above = &a->spans[s->above];
    if (below->state == HOLE) {
        bin_remove(a, below);
        s->offset = below->offset;
        s->size += below->size;
        remove_span(a, s->below);
    }
    if (above->state == HOLE) {
        bin_remove(a, above);
        s->size += above->size;
        remove_span(a, s->above);
    }
    if (s->above) {
        bin_insert(a, slot);
    } else {
        a->stats.offset = s->offset;
        if (a->stats.floor > s->offset) {
            a->stats.floor = s->offset;
            if (UNLIKELY(a->logs)) pa_log_floor(a);
        }
        remove_span(a, slot);
    }
    return s->below;
}

void pa_drop_top_hole(pa_arena *a) {
    uint32_t slot = a->spans[0].below;
    bin_remove(a, &a->spans[slot]);
    pa_free_span(a, slot);
}

bool pa_extend_span(pa_arena *a, uint32_t slot, size_t size) {
    span *s = &a->spans[slot], *above = &a->spans[s->above];
    size_t extra = size - s->size;
    if (!s->above) {
        if (!has_room(a, extra)) return false;
        raise_offset(a, a->stats.offset + extra);
    } else {
        if (above->state != HOLE || above->size < extra) return false;
        bin_remove(a, above);
        above->offset += extra;
        above->size -= extra;
        if (above->size)
            bin_insert(a, s->above);
        else
            remove_span(a, s->above);
    }
    s->size = size;
    return true;
}

bool pa_shrink_span(pa_arena *a, uint32_t slot, size_t size) {
    if (!a->spare && !pa_grow_spans(a)) return false;
    span *s = &a->spans[slot];
    mark_dead(a, s->offset + size, s->size - size);
    uint32_t tail = insert_span(a, slot, s->above, s->offset + size, s->size - size);
    s->size = size;
    pa_free_span(a, tail);
    return true;
}

void pa_flush_cache(pa_arena *a) {
    if (!a->cache_in_use) return;
    a->cache_in_use = false;
    for (unsigned word = 0; word < CACHE_SIZES / 64; word++) {
        for (uint64_t *map = &a->cache_map[word]; *map; *map &= *map - 1) {
            uint32_t *head = &a->cache[64 * word + (unsigned)__builtin_ctzll(*map)];
            while (*head) {
                uint32_t slot = *head;
                *head = a->spans[slot].next;
                pa_free_span(a, slot);
            }
        }
    }
}
