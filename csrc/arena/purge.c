/* Which dead pages go back to the system, and how.
 *
 * Holes merge and split all the time, so ages belong to addresses and not to spans. A sweep marks
 * the dead slices of each chunk as idle, an allocation takes the mark off, and the slices that keep
 * it for long enough are purged. The first chunk is never purged, so a small arena pays nothing. */
#include "internal.h"

#define ALL_SLICES UINT32_MAX
/* The epoch of a cached span that a sweep has seen. Issuing the span overwrites it. */
#define SWEPT UINT64_MAX

enum { LONGEST_PAUSE = 300 }; /* in delays; a longer pause is not taken for part of a loop */

/* The bits in chunk `index` of the slices [first, end), which are numbered from the slab's start.
 */
static inline uint32_t slice_mask(size_t index, size_t first, size_t end) {
    size_t start = index * SLICES;
    uint32_t mask = first > start ? ALL_SLICES << (first - start) : ALL_SLICES;
    return end < start + SLICES ? mask & ~(ALL_SLICES << (end - start)) : mask;
}

static inline size_t slices_to(size_t end) {
    return round_up(end, SLICE) / SLICE;
}

static size_t chunk_size(const pa_arena *a, size_t index) {
    size_t rest = a->mapped - index * HUGE_PAGE;
    return rest < HUGE_PAGE ? rest : HUGE_PAGE;
}

/* ---- Allocations ---- */

/* Pages that the program used again after a pause are next kept through a pause twice as long. */
static void learn_pause(pa_arena *a, pa_chunk *c, double since) {
    double pause = pa_os_seconds() - since;
    if (pause > LONGEST_PAUSE * a->decay.delay)
        c->hold = 0;
    else if (2 * pause > c->hold)
        c->hold = 2 * pause;
}

static NOINLINE void reuse(pa_arena *a, size_t index, uint32_t mask) {
    pa_chunk *c = &a->chunks[index];
    /* Another thread may be discarding these very pages. */
    if (mask & ~c->dirty) lock_wait_until_free(&a->purge_lock);
    if (mask & c->purged)
        learn_pause(a, c, c->purged_since);
    else if (mask & c->idle & c->dirty)
        learn_pause(a, c, c->idle_since);
    c->dirty |= mask;
    c->idle &= ~mask;
    c->due &= ~mask;
    c->purged &= ~mask;
    if (c->split && !c->purged) {
        pa_os_use_huge_pages(a->base + index * HUGE_PAGE, chunk_size(a, index), true);
        c->split = false;
    }
}

void pa_warm_up(pa_arena *a, size_t offset, size_t end) {
    if (end > a->touched) {
        if (a->touched <= HUGE_PAGE && end > HUGE_PAGE) a->poll_at = 0;
        a->touched = end;
    }
    if (end == a->stats.offset) {
        if (offset < a->warm_start) a->warm_start = offset;
        a->warm_end = end;
    }
    for (size_t index = offset / HUGE_PAGE; a->chunks && index * HUGE_PAGE < end; index++) {
        const pa_chunk *c = &a->chunks[index];
        uint32_t cold = c->idle | ~c->dirty;
        if (!cold) continue;
        uint32_t mask = slice_mask(index, offset / SLICE, slices_to(end));
        if (mask & cold) reuse(a, index, mask);
    }
}

bool pa_is_safe_from_purge(const pa_arena *a, const span *s) {
    size_t first = s->offset / SLICE, end = slices_to(end_of(s));
    for (size_t index = first / SLICES; a->chunks && index * SLICES < end; index++) {
        const pa_chunk *c = &a->chunks[index];
        if (slice_mask(index, first, end) & (c->due | ~c->dirty)) return false;
    }
    return true;
}

/* ---- Sweeps ---- */

static size_t chunk_count(const pa_arena *a) {
    return round_up(a->touched, HUGE_PAGE) / HUGE_PAGE;
}

static void mark_dead_slices(pa_arena *a, size_t offset, size_t end_offset) {
    size_t first = slices_to(offset), end = end_offset / SLICE;
    for (size_t index = first / SLICES; first < end && index * SLICES < end; index++)
        a->chunks[index].dead |= slice_mask(index, first, end);
}

/* The cache issues blocks without pa_warm_up. So a cached span that the last sweep did not mark as
 * SWEPT has been used since, and its slices are not idle. */
static void notice_cached(pa_arena *a, span *s) {
    size_t first = s->offset / SLICE, end = slices_to(end_of(s));
    for (size_t index = first / SLICES; index * SLICES < end; index++) {
        uint32_t mask = slice_mask(index, first, end);
        a->chunks[index].cached |= mask;
        if (s->epoch != SWEPT) a->chunks[index].idle &= ~mask;
    }
    s->epoch = SWEPT;
}

/* Sets `dead` and `cached` in each chunk, and returns the count of spans. It moves nothing, so that
 * the layout of a steady loop does not depend on the time. */
static size_t find_dead_slices(pa_arena *a) {
    size_t visited = 0, run = 0, top = chunk_count(a) * HUGE_PAGE;
    for (size_t index = 0; index < chunk_count(a); index++)
        a->chunks[index].dead = a->chunks[index].cached = 0;
    for (uint32_t slot = a->spans[0].above; slot; slot = a->spans[slot].above, visited++) {
        span *s = &a->spans[slot];
        if (s->state == CACHED) notice_cached(a, s);
        if (s->state != LIVE && !(s->state == RETAINED && a->poison)) continue;
        mark_dead_slices(a, run, s->offset);
        run = end_of(s);
    }
    mark_dead_slices(a, run, top < a->mapped ? top : a->mapped);
    a->warm_start = a->warm_end = a->stats.offset;
    return visited;
}

/* A huge page is split only if that gives back half of it. */
static bool is_worth_purging(const pa_chunk *c) {
    int count = __builtin_popcount(c->idle & c->dirty);
    return count >= (c->idle == ALL_SLICES || c->split ? 1 : SLICES / 2);
}

static void discard_slices(pa_arena *a, size_t index, uint64_t mask) {
    while (mask) {
        unsigned first = (unsigned)__builtin_ctzll(mask);
        uint64_t carried = mask + ((uint64_t)1 << first);
        size_t offset = index * HUGE_PAGE + first * SLICE;
        size_t size = ((unsigned)__builtin_ctzll(carried) - first) * SLICE;
        if (!pa_discard(a, offset, size)) {
            /* The system keeps locked pages, but zeroed blocks now count on their being clear. */
            pa_fill(a, offset, size, 0);
            TRACK_DEAD(a->base + offset, size);
        }
        mask &= carried;
    }
}

static void lower_touched(pa_arena *a) {
    size_t end = slices_to(a->touched);
    while (end && !(a->chunks[(end - 1) / SLICES].dirty >> (end - 1) % SLICES & 1)) end--;
    size_t touched = end * SLICE > a->stats.offset ? end * SLICE : a->stats.offset;
    if (touched < a->touched) a->touched = touched;
    if (touched < a->warm_end) a->warm_start = a->warm_end = a->stats.offset;
}

/* It lets go of the arena's lock for the system calls. Only a thread that is given fresh or purged
 * pages meanwhile has to wait, and only for this one chunk. */
static void purge_chunk(pa_arena *a, size_t index) {
    pa_chunk *c = &a->chunks[index];
    uint32_t due = c->due;
    bool split = due != ALL_SLICES, was_split = c->split;
    c->split = split;
    c->purged |= due & c->dirty;
    c->purged_since = c->idle_since;
    c->dirty &= ~due;
    c->due = 0;
    lower_touched(a);
    size_t size = chunk_size(a, index);

    lock_acquire(&a->purge_lock);
    lock_release(&a->lock);
    /* Left alone, khugepaged would fill the gaps to make a huge page again. */
    if (split != was_split) pa_os_use_huge_pages(a->base + index * HUGE_PAGE, size, !split);
    discard_slices(a, index, due);
    lock_release(&a->purge_lock);
    lock_acquire(&a->lock);
}

static void purge_due(pa_arena *a) {
    /* The cache must not issue a block that is due, so this comes before the lock is let go. */
    for (size_t index = 1; index < chunk_count(a); index++)
        if (a->chunks[index].due & a->chunks[index].cached) pa_flush_cache(a);
    for (size_t index = chunk_count(a); index-- > 1;)
        if (a->chunks[index].due) purge_chunk(a, index);
}

/* A loop's blocks move between chunks from step to step, so all the chunks that have been used
 * again after a pause wait for the longest `hold` of any. */
static double longest_hold(const pa_arena *a) {
    double hold = a->decay.delay;
    for (const pa_chunk *c = a->chunks + 1; c < a->chunks + chunk_count(a); c++)
        if (c->dirty && c->hold > hold) hold = c->hold;
    return hold;
}

size_t pa_purge_idle(pa_arena *a, double now, double dead_since) {
    size_t visited = find_dead_slices(a);
    double hold = longest_hold(a);
    for (size_t index = 1; index < chunk_count(a); index++) {
        pa_chunk *c = &a->chunks[index];
        c->idle &= c->dead;
        if (!is_worth_purging(c)) {
            c->idle = c->dead;
            c->idle_since = dead_since;
        }
        bool expired = now - c->idle_since >= (c->hold > 0 ? hold : a->decay.delay);
        c->due = expired && is_worth_purging(c) ? c->idle : 0;
    }
    purge_due(a);
    return visited;
}

size_t pa_purge_all(pa_arena *a) {
    size_t visited = find_dead_slices(a);
    double now = pa_os_seconds();
    for (size_t index = 1; index < chunk_count(a); index++) {
        pa_chunk *c = &a->chunks[index];
        c->idle = c->dead;
        c->idle_since = now;
        c->due = c->dead & c->dirty ? c->dead : 0;
    }
    purge_due(a);
    return visited;
}
