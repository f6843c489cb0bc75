/* Reading an arena: totals, blocks and invariants. */
#include "internal.h"

void pa_get_stats(pa_arena *a, pa_stats *out) {
    lock_acquire(&a->lock);
    pa_flush_cache(a);
    *out = a->stats;
    out->epoch = pa_epoch(a);
    lock_release(&a->lock);
    out->free_bytes = out->offset - out->live_bytes - out->retained_bytes;
}

size_t pa_mapped_bytes(pa_arena *a) {
    lock_acquire(&a->lock);
    size_t mapped = a->mapped;
    lock_release(&a->lock);
    return mapped;
}

static size_t largest_hole(pa_arena *a) {
    pa_flush_cache(a);
    size_t largest = (a->mapped - a->stats.offset) >> a->shift << a->shift;
    if (a->level_map) {
        unsigned level = 63 - (unsigned)__builtin_clzll(a->level_map);
        unsigned bin = (level << BIN_BITS) + 31 - (unsigned)__builtin_clz(a->bin_map[level]);
        for (uint32_t slot = a->bins[bin]; slot; slot = a->spans[slot].next)
            if (a->spans[slot].size > largest) largest = a->spans[slot].size;
    }
    return largest;
}

size_t pa_largest_hole(pa_arena *a) {
    lock_acquire(&a->lock);
    size_t largest = largest_hole(a);
    lock_release(&a->lock);
    return largest;
}

/* The totals are kept now, since a library frees its temporaries before its error is raised. */
void pa_note_refusal(pa_arena *a, size_t nbytes) {
    pa_stats *stats = &a->stats;
    stats->refusals++;
    stats->refused_bytes = nbytes;
    a->refusal = (pa_refusal){.request = nbytes,
                              .live_bytes = stats->live_bytes,
                              .retained_bytes = stats->retained_bytes,
                              .free_bytes = a->mapped - stats->live_bytes - stats->retained_bytes,
                              .largest_hole = largest_hole(a)};
    if (a->logs) pa_log_refusal(a);
}

void pa_get_refusal(pa_arena *a, pa_refusal *out) {
    lock_acquire(&a->lock);
    *out = a->refusal;
    lock_release(&a->lock);
}

pa_status pa_describe(pa_arena *a, pa_handle block, pa_info *out) {
    lock_acquire(&a->lock);
    const span *s = resolve(a, block);
    if (s && out) *out = info_of(s);
    lock_release(&a->lock);
    return s ? PA_OK : PA_STALE;
}

size_t pa_list(pa_arena *a, pa_info *out, size_t room) {
    size_t count = 0;
    lock_acquire(&a->lock);
    for (uint32_t slot = a->spans[0].above; slot; slot = a->spans[slot].above) {
        const span *s = &a->spans[slot];
        if (s->state != LIVE && s->state != RETAINED) continue;
        if (count < room) out[count] = info_of(s);
        count++;
    }
    lock_release(&a->lock);
    return count;
}

/* ---- Invariants ---- */

#define REQUIRE(condition, broken)                                                                 \
    do {                                                                                           \
        if (!(condition)) return broken;                                                           \
    } while (0)

typedef struct {
    size_t in_state[RETAINED + 1];
    size_t resettable, live_bytes, retained_bytes, pinned_bytes, deferred_bytes;
} totals;

static const char *check_span(const pa_arena *a, uint32_t slot, totals *seen) {
    const span *s = &a->spans[slot];
    REQUIRE(s->state >= HOLE && s->state <= RETAINED, "a spare span is in the ring");
    REQUIRE(s->size && s->size % a->config.alignment == 0, "a span is empty or misaligned");
    REQUIRE((s->id != 0) == (s->state == LIVE), "an id does not match its span's state");
    REQUIRE(s->state == LIVE || !s->pins, "a dead span is pinned");
    REQUIRE(end_of(s) <= a->touched, "a span covers bytes that are thought to be zero");
    if (s->state == LIVE || s->state == CACHED)
        REQUIRE(pa_is_safe_from_purge(a, s), "a block lies in pages that are purged or due");
    seen->in_state[s->state]++;
    seen->resettable += is_resettable(s);
    if (s->state == HOLE)
        REQUIRE(s->above && a->spans[s->above].state != HOLE, "a hole was not merged");
    if (s->state == RETAINED) seen->retained_bytes += s->size;
    if (s->state != LIVE) return NULL;

    REQUIRE(s->pins || !(s->flags & PA_DEFERRED), "a deferred free outlasted its pins");
    if (s->flags & PA_ADOPTED)
        REQUIRE(a->adopted[s->offset >> a->shift] == slot, "an adopted block cannot be found");
    seen->live_bytes += s->size;
    if (s->pins) seen->pinned_bytes += s->size;
    if (s->flags & PA_DEFERRED) seen->deferred_bytes += s->size;
    return NULL;
}

static const char *check_ring(const pa_arena *a, totals *seen) {
    size_t offset = 0;
    uint32_t below = 0;
    for (uint32_t slot = a->spans[0].above; slot; below = slot, slot = a->spans[slot].above) {
        REQUIRE(slot < a->span_count && a->spans[slot].below == below, "the ring is broken");
        REQUIRE(a->spans[slot].offset == offset, "spans overlap or leave a gap");
        const char *broken = check_span(a, slot, seen);
        if (broken) return broken;
        offset = end_of(&a->spans[slot]);
    }
    REQUIRE(a->spans[0].below == below, "the ring is not closed");
    REQUIRE(offset == a->stats.offset, "the spans do not end at the offset");
    return NULL;
}

static const char *check_totals(const pa_arena *a, const totals *seen) {
    const pa_stats *stats = &a->stats;
    REQUIRE(stats->floor <= stats->offset && stats->offset <= stats->high_water &&
                stats->high_water <= (a->config.commit ? stats->capacity : a->mapped) &&
                stats->offset <= a->mapped && a->mapped <= stats->capacity,
            "floor, offset, high water, mapping and capacity are out of order");
    REQUIRE(stats->offset <= a->warm_end && a->warm_end <= a->touched, "the warm range is wrong");
    REQUIRE(seen->live_bytes == stats->live_bytes, "live_bytes is wrong");
    REQUIRE(seen->retained_bytes == stats->retained_bytes, "retained_bytes is wrong");
    REQUIRE(seen->pinned_bytes == stats->pinned_bytes, "pinned_bytes is wrong");
    REQUIRE(seen->deferred_bytes == stats->deferred_bytes, "deferred_bytes is wrong");
    REQUIRE(seen->resettable == a->resettable, "the count of resettable spans is wrong");
    return NULL;
}

static const char *check_bins(const pa_arena *a, size_t holes) {
    for (unsigned bin = 0; bin < LEVELS * BINS_PER_LEVEL; bin++) {
        uint32_t map = a->bin_map[bin >> BIN_BITS], prev = 0;
        REQUIRE((map >> bin % BINS_PER_LEVEL & 1) == (a->bins[bin] != 0) &&
                    (a->level_map >> (bin >> BIN_BITS) & 1) == (map != 0),
                "a bitmap does not match its bin");
        for (uint32_t slot = a->bins[bin]; slot; prev = slot, slot = a->spans[slot].next) {
            const span *s = &a->spans[slot];
            REQUIRE(holes-- && s->state == HOLE && s->prev == prev, "a bin's list is broken");
            REQUIRE(s->bin == bin && pa_bin_of(a, s->size) == bin, "a hole is in the wrong bin");
        }
    }
    return holes ? "a hole is in no bin" : NULL;
}

static const char *check_cache(const pa_arena *a, size_t cached) {
    REQUIRE(!cached || (a->cache_in_use && !a->poison && !a->closed), "the cache must be empty");
    for (size_t units = 0; units < CACHE_SIZES; units++) {
        for (uint32_t slot = a->cache[units]; slot; slot = a->spans[slot].next) {
            const span *s = &a->spans[slot];
            REQUIRE(cached-- && s->state == CACHED && s->size >> a->shift == units &&
                        (a->cache_map[units / 64] >> units % 64 & 1),
                    "a cache list is broken");
        }
    }
    return cached ? "a cached span is in no list" : NULL;
}

static const char *check_spares(const pa_arena *a, const totals *seen) {
    size_t spares = a->span_count - 1;
    for (unsigned state = HOLE; state <= RETAINED; state++) spares -= seen->in_state[state];
    for (uint32_t slot = a->spare; slot; slot = a->spans[slot].next)
        REQUIRE(spares-- && a->spans[slot].state == SPARE && !a->spans[slot].id,
                "the spare list is broken");
    return spares ? "a span has leaked" : NULL;
}

const char *pa_check(pa_arena *a) {
    totals seen = {0};
    lock_acquire(&a->lock);
    const char *broken = check_ring(a, &seen);
    if (!broken) broken = check_totals(a, &seen);
    if (!broken) broken = check_bins(a, seen.in_state[HOLE]);
    if (!broken) broken = check_cache(a, seen.in_state[CACHED]);
    if (!broken) broken = check_spares(a, &seen);
    lock_release(&a->lock);
    return broken;
}
