/* The life of a block: alloc, pin, unpin and free, by handle and by address. */
#include "internal.h"

#include <string.h>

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
static NOINLINE pa_status alloc_locked(pa_arena *a, size_t nbytes, unsigned options, uint32_t label,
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
     * kill a step block and reissue its bytes, so only adopted blocks are filled without the lock.
     */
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
        return alloc_locked(a, nbytes, options, label, out);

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

/* ---- By address ---- */

static inline span *adopted_at(const pa_arena *a, const void *ptr) {
    size_t offset = (uintptr_t)ptr - (uintptr_t)a->base;
    if (UNLIKELY(offset >= a->stats.offset)) return NULL;
    span *s = &a->spans[a->adopted[offset >> a->shift]];
    return LIKELY(s->offset == offset && s->state == LIVE && (s->flags & PA_ADOPTED)) ? s : NULL;
}

static NOINLINE void *adopt_uncached(pa_arena *a, size_t nbytes, unsigned options, uint32_t label) {
    pa_block block;
    return alloc_locked(a, nbytes, PA_ADOPTED | options, label, &block) == PA_OK ? block.ptr : NULL;
}

/* It is called with the lock held, and releases it. */
static inline void *adopt_locked(pa_arena *a, size_t nbytes, unsigned options, uint32_t label,
                                 bool fast) {
    size_t units = ((nbytes - 1) >> a->shift) + 1;
    uint32_t slot = units < CACHE_SIZES ? a->cache[units] : 0;
    if (UNLIKELY(!slot)) return adopt_uncached(a, nbytes, options, label);

    span *s = &a->spans[slot];
    size_t offset = s->offset, size = s->size;
    a->cache[units] = s->next;
    init_block(a, s, PA_ADOPTED, label);
    if (fast) {
        lock_release(&a->lock);
    } else {
        log_event(a, PA_EVENT_BLOCK, s);
        unlock_after_alloc(a);
    }
    if (options & PA_ZEROED) pa_fill(a, offset, size, 0);
    track_request(a, a->base + offset, nbytes, size);
    return a->base + offset;
}

static NOINLINE void *adopt_slowly(pa_arena *a, size_t nbytes, unsigned options) {
    pa_labeller labeller = a->labeller;
    uint32_t label = 0;
    if (labeller) {
        lock_release(&a->lock);
        label = labeller(a);
        lock_acquire(&a->lock);
    }
    return adopt_locked(a, nbytes, options, label, false);
}

static inline void *adopt(pa_arena *a, size_t nbytes, unsigned options) {
    lock_acquire(&a->lock);
    if (UNLIKELY(a->watched || is_poll_due(a))) return adopt_slowly(a, nbytes, options);
    return adopt_locked(a, nbytes, options, 0, true);
}

void *pa_malloc(pa_arena *a, size_t nbytes) {
    return adopt(a, nbytes, 0);
}

void *pa_calloc(pa_arena *a, size_t count, size_t size) {
    size_t nbytes;
    if (__builtin_mul_overflow(count, size, &nbytes)) nbytes = SIZE_MAX;
    return adopt(a, nbytes, PA_ZEROED);
}

void pa_mfree(pa_arena *a, void *ptr) {
    lock_acquire(&a->lock);
    span *s = adopted_at(a, ptr);
    if (LIKELY(s)) {
        size_t units = s->size >> a->shift;
        /* The cache stays empty under poison and after close, so pa_malloc tests for neither. */
        if (LIKELY(units < CACHE_SIZES && !s->pins && !a->poison && !a->closed)) {
            log_event(a, PA_EVENT_FREE, s);
            kill_block(a, s);
            s->state = CACHED;
            s->next = a->cache[units];
            a->cache[units] = (uint32_t)(s - a->spans);
            if (UNLIKELY(!(a->cache_map[units / 64] >> units % 64 & 1))) {
                a->cache_map[units / 64] |= (uint64_t)1 << units % 64;
                a->cache_in_use = true;
            }
        } else {
            pa_free_or_defer(a, s);
        }
    }
    unlock_after_free(a);
}

/* A pinned block keeps its size: the pin's holder may read all of it. */
static bool resize_in_place(pa_arena *a, uint32_t slot, size_t size) {
    span *s = &a->spans[slot];
    size_t old = s->size;
    if (size <= old) {
        if (size < old && !s->pins) pa_shrink_span(a, slot, size);
        return true;
    }
    if (s->pins || a->closed) return false;
    if (!pa_extend_span(a, slot, size)) {
        pa_flush_cache(a);
        if (!pa_extend_span(a, slot, size)) return false;
    }
    count_live(a, size - old);
    count_touched(a, s->offset + old, end_of(s));
    if (a->poison) {
        pa_fill(a, s->offset + old, size - old, PA_POISON);
        a->stats.poison_fills++;
    }
    return true;
}

void *pa_realloc(pa_arena *a, void *ptr, size_t nbytes) {
    if (!ptr) return pa_malloc(a, nbytes);
    lock_acquire(&a->lock);
    span *s = adopted_at(a, ptr);
    size_t old = s ? s->size : 0;
    uint32_t slot = s ? (uint32_t)(s - a->spans) : 0; /* a resize may move the spans */
    bool resized = s && nbytes <= a->stats.capacity && resize_in_place(a, slot, rounded(a, nbytes));
    if (resized) log_event(a, PA_EVENT_BLOCK, &a->spans[slot]);
    unlock_after_free(a);
    if (resized) {
        track_request(a, ptr, nbytes, rounded(a, nbytes));
        return ptr;
    }
    void *moved = old && !a->config.fill ? pa_malloc(a, nbytes) : NULL;
    if (!moved) return NULL;
    TRACK_LIVE(ptr, old);
    memcpy(moved, ptr, old);
    pa_mfree(a, ptr);
    return moved;
}

pa_status pa_find(pa_arena *a, const void *ptr, pa_block *out) {
    lock_acquire(&a->lock);
    span *s = adopted_at(a, ptr);
    if (s) *out = block_in(a, s);
    lock_release(&a->lock);
    return s ? PA_OK : PA_INVALID;
}
