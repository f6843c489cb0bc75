/* Blocks by handle: alloc, pin, unpin and free. */
#include "blocks.h"

NOINLINE pa_status pa_alloc_and_unlock(pa_arena *a, size_t nbytes, unsigned options, uint32_t label,
                                       pa_block *out) {
    size_t size = rounded(a, nbytes);
    uint32_t slot = 0;
    pa_status status = options & ~(unsigned)(PA_ADOPTED | PA_ZEROED) ? PA_INVALID
                       : a->closed                                   ? PA_CLOSED
                       : nbytes > a->stats.capacity                  ? PA_EXHAUSTED
                                                                     : pa_place(a, size, &slot);
    if (UNLIKELY(status != PA_OK)) {
        if (status == PA_EXHAUSTED) pa_note_refusal(a, nbytes);
        lock_release(&a->lock);
        return status;
    }
    span *s = &a->spans[slot];
    size_t offset = s->offset, dirty = a->config.slab ? SIZE_MAX : a->touched;
    count_touched(a, offset, offset + size);
    init_block(a, s, options & PA_ADOPTED, label);
    log_event(a, PA_EVENT_BLOCK, s);
    if (options & PA_ADOPTED)
        a->adopted[offset >> a->shift] = slot;
    else
        a->resettable++;
    *out = block_in(a, s);

    size_t to_fill = 0;
    if (options & PA_ZEROED) {
        if (offset < dirty) to_fill = size < dirty - offset ? size : dirty - offset;
    } else if (a->poison) {
        to_fill = size;
        a->stats.poison_fills++;
    }
    /* A large fill should not hold up other threads. But once the lock is released, a reset may
     * kill a step block and reissue its bytes, so only an adopted block is filled without it. */
    if (options & PA_ADOPTED) unlock_after_alloc(a);
    if (to_fill) pa_fill(a, offset, to_fill, options & PA_ZEROED ? 0 : PA_POISON);
    track_request(a, out->ptr, nbytes, size);
    if (!(options & PA_ADOPTED)) unlock_after_alloc(a);
    return PA_OK;
}

pa_status pa_alloc(pa_arena *a, size_t nbytes, unsigned options, uint32_t label, pa_block *out) {
    size_t size = rounded(a, nbytes);
    lock_acquire(&a->lock);
    size_t offset = a->stats.offset;
    /* The usual case after a reset: no holes, and a bump over bytes that were used lately. */
    if (UNLIKELY(options || a->poison || a->closed || a->watched || a->level_map || !a->spare ||
                 offset < a->warm_start || size - 1 >= a->warm_end - offset || is_poll_due(a)))
        return pa_alloc_and_unlock(a, nbytes, options, label, out);

    uint32_t slot = insert_span(a, a->spans[0].below, 0, offset, size);
    span *s = &a->spans[slot];
    a->stats.offset = offset + size;
    a->resettable++;
    init_block(a, s, 0, label);
    *out = (pa_block){{s->id, slot}, a->base + offset, size};
    track_request(a, out->ptr, nbytes, size);
    lock_release(&a->lock);
    return PA_OK;
}

static inline void free_now(pa_arena *a, span *s) {
    log_event(a, PA_EVENT_FREE, s);
    a->resettable -= is_resettable(s);
    kill_block(a, s);
    pa_free_span(a, (uint32_t)(s - a->spans));
}

NOINLINE pa_status pa_free_or_defer(pa_arena *a, span *s) {
    if (LIKELY(!s->pins)) {
        free_now(a, s);
        return PA_OK;
    }
    if (s->flags & PA_DEFERRED) return PA_DOUBLE_FREE;
    if (s->flags & PA_EXEMPT) a->resettable++;
    s->flags = (s->flags & PA_ADOPTED) | PA_DEFERRED;
    a->stats.deferred_bytes += s->size;
    log_event(a, PA_EVENT_BLOCK, s);
    return PA_OK;
}

pa_status pa_free(pa_arena *a, pa_handle block) {
    lock_acquire(&a->lock);
    span *s = resolve(a, block);
    pa_status status = !s                      ? PA_STALE
                       : s->flags & PA_ADOPTED ? PA_NOT_OWNER
                                               : pa_free_or_defer(a, s);
    if (!s) a->stats.stale_frees++;
    unlock_after_free(a);
    return status;
}

pa_status pa_drop(pa_arena *a, pa_handle block) {
    lock_acquire(&a->lock);
    span *s = resolve(a, block);
    pa_status status = s ? pa_free_or_defer(a, s) : PA_STALE;
    unlock_after_free(a);
    return status;
}

pa_status pa_pin(pa_arena *a, pa_handle block, uint32_t label) {
    lock_acquire(&a->lock);
    span *s = resolve(a, block);
    pa_status status = !s ? PA_STALE : s->pins == UINT32_MAX ? PA_INVALID : PA_OK;
    if (status == PA_OK) {
        if (label) s->pin_label = label;
        if (s->pins++ == 0) {
            a->stats.pinned_bytes += s->size;
            if (a->stats.pinned_bytes > a->stats.pinned_high_water)
                a->stats.pinned_high_water = a->stats.pinned_bytes;
        }
        log_event(a, PA_EVENT_BLOCK, s);
    }
    lock_release(&a->lock);
    return status;
}

static inline pa_status unpin(pa_arena *a, pa_handle block, const uint32_t *remaining_label) {
    lock_acquire(&a->lock);
    span *s = resolve(a, block);
    pa_status status = !s ? PA_STALE : !s->pins ? PA_NOT_PINNED : PA_OK;
    if (status == PA_OK && remaining_label) s->pin_label = *remaining_label;
    if (status == PA_OK && --s->pins == 0) {
        s->pin_label = 0;
        a->stats.pinned_bytes -= s->size;
        if (s->flags & PA_DEFERRED) {
            a->stats.deferred_bytes -= s->size;
            free_now(a, s);
            s = NULL;
        }
    }
    if (status == PA_OK && s) log_event(a, PA_EVENT_BLOCK, s);
    unlock_after_free(a);
    return status;
}

pa_status pa_unpin(pa_arena *a, pa_handle block) {
    return unpin(a, block, NULL);
}

pa_status pa_unpin_leaving(pa_arena *a, pa_handle block, uint32_t label) {
    return unpin(a, block, &label);
}
