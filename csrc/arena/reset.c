/* What happens between steps: reset, the step boundary and trim. */
#include "internal.h"

/* Removes every span above the highest survivor or hole, and rewinds the offset to there. It leaves
 * no holes, so nothing needs merging. Returns the new highest span. */
static uint32_t rewind_top(pa_arena *a) {
    span *spans = a->spans;
    uint32_t slot = spans[0].below, spare = a->spare;
    size_t count = 0;
    for (; slot && spans[slot].state != HOLE && !survives(&spans[slot]); count++) {
        span *s = &spans[slot];
        if (s->state == RETAINED)
            a->stats.retained_bytes -= s->size;
        else
            kill_block(a, s);
        s->state = SPARE;
        s->next = spare;
        spare = slot;
        slot = s->below;
    }
    a->spare = spare;
    a->resettable -= count;
    a->stats.offset = end_of(&spans[slot]);
    spans[0].below = slot;
    spans[slot].above = 0;
    return slot;
}

/* Applies a reset to one resettable span under the floor. Returns the next span down. */
static uint32_t reset_span(pa_arena *a, uint32_t slot) {
    span *s = &a->spans[slot];
    if (s->state == RETAINED) {
        a->stats.retained_bytes -= s->size;
        a->resettable--;
        return pa_free_span(a, slot);
    }
    if (!s->pins) {
        kill_block(a, s);
        s->state = RETAINED;
        a->stats.retained_bytes += s->size;
    } else if (s->flags & PA_DEFERRED) {
        s->flags = PA_DEFERRED_TO_RESET;
        a->stats.deferred_bytes -= s->size;
    }
    return s->below;
}

void pa_reset(pa_arena *a, bool retain) {
    lock_acquire(&a->lock);
    pa_flush_cache(a);
    if (UNLIKELY(a->logs)) pa_log_before_reset(a);
    a->stats.floor = 0; /* set below; meanwhile 0 keeps a rewind from logging a new floor */
    while (!retain && a->spans[rewind_top(a)].state == HOLE) pa_drop_top_hole(a);

    /* Long-lived blocks gather at the bottom, so stop once every resettable span has been seen. */
    size_t floor = 0, unseen = a->resettable;
    for (uint32_t slot = a->spans[0].below; slot && (unseen || !floor);) {
        span *s = &a->spans[slot];
        if (!floor && survives(s)) floor = end_of(s);
        if (is_resettable(s)) {
            unseen--;
            slot = reset_span(a, slot);
        } else {
            slot = s->below;
        }
    }
    a->stats.floor = floor;
    if (UNLIKELY(a->logs)) pa_log_after_reset(a, retain);
    atomic_store_explicit(&a->epoch, pa_epoch(a) + 1, memory_order_relaxed);
    pa_poll_and_unlock(a);
}

void pa_mark_step_boundary(pa_arena *a) {
    lock_acquire(&a->lock);
    for (uint32_t slot = a->spans[0].above; slot; slot = a->spans[slot].above) {
        span *s = &a->spans[slot];
        /* A block whose free is deferred does not become exempt, or it might never die. */
        if (s->state == LIVE && s->flags == 0) {
            s->flags = PA_EXEMPT;
            a->resettable--;
            if (a->peak) pa_peak_update(a, s, true);
        }
    }
    lock_release(&a->lock);
}

/* Under poison a stale read must find NaN, and not an address with no memory. */
static size_t trim_callers_slab(pa_arena *a) {
    lock_acquire(&a->lock);
    size_t returned = a->config.commit && !a->poison ? pa_shrink_slab(a) : 0;
    lock_release(&a->lock);
    return returned;
}

size_t pa_trim(pa_arena *a) {
    if (a->config.slab) return trim_callers_slab(a);
    size_t returned = 0, page = pa_os_page_size();
    lock_acquire(&a->lock);
    size_t touched = a->touched;
    /* The bulk goes without the lock. That leaves the first chunk, and pieces under a slice. */
    pa_purge_all(a);
    pa_flush_cache(a);
    for (uint32_t slot = a->spans[0].above; slot; slot = a->spans[slot].above) {
        const span *s = &a->spans[slot];
        if (s->state == HOLE || (s->state == RETAINED && !a->poison))
            returned += pa_discard(a, s->offset, s->size);
    }
    size_t top = round_up(a->stats.offset, page);
    size_t end = round_up(touched > a->touched ? touched : a->touched, page);
    if (end > top && pa_discard(a, top, end - top)) {
        returned += end - top;
        a->touched = top;
        a->warm_start = a->warm_end = a->stats.offset;
    }
    lock_release(&a->lock);
    return returned;
}
