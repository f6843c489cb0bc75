/* Adopted blocks by address: the calls in the shape of malloc, and their cache of small blocks.
 *
 * pa_mfree keeps a small block whole for the next request of its size, which skips a merge and a
 * split. Cached blocks count as free. They are merged before a refusal, a reset or a trim. */
#include "blocks.h"

#include <string.h>

static inline span *adopted_at(const pa_arena *a, const void *ptr) {
    size_t offset = (uintptr_t)ptr - (uintptr_t)a->base;
    if (UNLIKELY(offset >= a->stats.offset)) return NULL;
    span *s = &a->spans[a->adopted[offset >> a->shift]];
    return LIKELY(s->offset == offset && s->state == LIVE && (s->flags & PA_ADOPTED)) ? s : NULL;
}

static NOINLINE void *adopt_uncached(pa_arena *a, size_t nbytes, unsigned options, uint32_t label) {
    pa_block block;
    return pa_alloc_and_unlock(a, nbytes, PA_ADOPTED | options, label, &block) == PA_OK ? block.ptr
                                                                                        : NULL;
}

/* With `fast`, the caller has seen that nothing watches the arena and that no poll is due. */
static inline void *adopt_and_unlock(pa_arena *a, size_t nbytes, unsigned options, uint32_t label,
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
    return adopt_and_unlock(a, nbytes, options, label, false);
}

static inline void *adopt(pa_arena *a, size_t nbytes, unsigned options) {
    lock_acquire(&a->lock);
    if (UNLIKELY(a->watched || is_poll_due(a))) return adopt_slowly(a, nbytes, options);
    return adopt_and_unlock(a, nbytes, options, 0, true);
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
