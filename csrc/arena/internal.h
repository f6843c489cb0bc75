/* The arena's state. The lock guards every field but the atomics and those set at creation. */
#ifndef PA_INTERNAL_H
#define PA_INTERNAL_H

#include "lock.h"
#include "os.h"
#include "pinarena.h"

#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define NOINLINE __attribute__((noinline))

enum { SPARE, HOLE, CACHED, LIVE, RETAINED };

/* A range of the slab. Spans tile [0, offset) in a ring, whose span 0 is an empty sentinel: its
 * `above` is the lowest span and its `below` the highest. Invariants, which pa_check verifies:
 * no two holes touch, the highest span is not a hole, and only a live span has an id. */
typedef struct {
    size_t offset, size;
    uint64_t id;
    uint64_t epoch;
    uint32_t below, above;
    uint32_t prev, next; /* in a bin of holes; `next` alone in the cache or the spare list */
    uint32_t label, pin_label;
    uint32_t pins;
    uint8_t state, flags;
    union {
        uint16_t bin;       /* of a hole */
        uint16_t abandoned; /* of a live block: see pa_abandon */
    };
} span;

_Static_assert(sizeof(span) == 64, "a span is one cache line");
_Static_assert(sizeof(size_t) == 8, "sizes are 64 bits wide");

enum {
    /* Holes are binned by size in units of the alignment: 32 bins for each power of two. */
    BIN_BITS = 5,
    BINS_PER_LEVEL = 1 << BIN_BITS,
    LEVELS = 56,
    /* pa_mfree keeps blocks of fewer units than this whole, for the next request of that size. */
    CACHE_SIZES = 4096,
};

#define MAX_CAPACITY ((size_t)1 << 56)
#define MAX_SPANS ((uint32_t)1 << 31)

/* Pages are purged in slices. A chunk is the slices of one huge page, with a bit for each. */
enum { SLICES = 32 };
#define SLICE (HUGE_PAGE / SLICES)

typedef struct {
    uint32_t dirty;  /* may hold something other than zeros */
    uint32_t dead;   /* had no live block at the last sweep */
    uint32_t cached; /* had a cached block at the last sweep */
    uint32_t idle;   /* dead ever since `idle_since` */
    uint32_t due;    /* idle, and about to be purged */
    uint32_t purged; /* given back, and dead ever since `purged_since` */
    bool split;      /* partly purged, and so kept in small pages */
    double idle_since, purged_since;
    double hold; /* twice the longest pause after which it was used again, or 0 */
} pa_chunk;

typedef struct {
    double delay, polled, next_sweep; /* in seconds */
    unsigned stride;                  /* allocations between readings of the clock */
    bool retired;
} pa_decay_state;

typedef struct pa_peak pa_peak;

struct pa_arena {
    pa_lock lock;
    bool poison, closed;
    bool watched;      /* it has logs or a labeller */
    bool cache_in_use; /* false if the cache is surely empty */
    unsigned shift;    /* log2 of the alignment */
    char *base;
    span *spans;
    uint32_t *adopted; /* by offset >> shift: the adopted span that last started there */
    uint32_t spare;    /* a list of spans that are not in the ring */
    uint32_t span_count;
    size_t resettable; /* the count of spans that a reset can change */
    size_t touched;    /* the high water since the last purge: above it, our own mapping is zeros */
    size_t mapped;     /* the slab's bytes that have memory: all, unless it is mapped as it fills */
    /* All these bytes have been issued since the last sweep, and the offset is not above them. */
    size_t warm_start, warm_end;
    uint64_t poll_at;    /* the count of allocations at which decay gets its next turn */
    int64_t free_budget; /* it also gets one after this many more bytes have died */
    _Atomic uint64_t epoch;
    pa_log *logs;
    pa_stats stats; /* pa_get_stats fills in free_bytes and epoch */

    uint64_t level_map; /* bit i: bin_map[i] is not 0 */
    uint32_t bin_map[LEVELS];
    uint32_t bins[LEVELS * BINS_PER_LEVEL];
    uint64_t cache_map[CACHE_SIZES / 64]; /* bit i: cache[i] may hold something */
    uint32_t cache[CACHE_SIZES];

    pa_config config;
    pa_chunk *chunks; /* NULL for the caller's own slab, which is never purged */
    pa_decay_state decay;
    pa_lock purge_lock; /* taken under `lock`, and held while a chunk's pages are discarded */
    pa_refusal refusal;
    pa_peak *peak; /* NULL until pa_watch_peak, which also adds a log */
    pa_labeller labeller;
    atomic_size_t references;
    pa_arena *older, *newer; /* in the list that the fork handlers walk */
};

static inline size_t end_of(const span *s) {
    return s->offset + s->size;
}

/* A reset can change only these: retained spans, and step blocks that are not exempt. */
static inline bool is_resettable(const span *s) {
    return s->state == RETAINED || (s->state == LIVE && !(s->flags & (PA_ADOPTED | PA_EXEMPT)));
}

static inline bool survives(const span *s) {
    return s->state == LIVE && (s->pins || (s->flags & (PA_ADOPTED | PA_EXEMPT)));
}

static inline pa_info info_of(const span *s) {
    return (pa_info){.id = s->id,
                     .offset = s->offset,
                     .nbytes = s->size,
                     .epoch = s->epoch,
                     .label = s->label,
                     .pin_label = s->pin_label,
                     .pins = s->pins,
                     .flags = s->state == RETAINED ? PA_RETAINED : s->flags};
}

/* The live span that a handle names, or NULL. */
static inline span *resolve(pa_arena *a, pa_handle handle) {
    if (UNLIKELY(handle.slot >= a->span_count || handle.id == 0)) return NULL;
    span *s = &a->spans[handle.slot];
    return s->id == handle.id ? s : NULL;
}

/* ---- place.c: where blocks go ---- */

/* Finds room for `size` bytes, a multiple of the alignment. The caller sets the span's state. */
pa_status pa_place(pa_arena *a, size_t size, uint32_t *slot);
/* Frees a span, and merges it with the holes beside it. At the top, it rewinds the offset instead
 * of leaving a hole. Returns the next span down. */
uint32_t pa_free_span(pa_arena *a, uint32_t slot);
/* Rewinds the offset past the highest span, which a reset has found to be a hole. */
void pa_drop_top_hole(pa_arena *a);
/* Grows a span into the free bytes above it, if there are enough. */
bool pa_extend_span(pa_arena *a, uint32_t slot, size_t size);
/* Frees all but the first `size` bytes of a span, unless there is no memory to record the hole. */
bool pa_shrink_span(pa_arena *a, uint32_t slot, size_t size);
/* Turns every cached span into a hole. */
void pa_flush_cache(pa_arena *a);
unsigned pa_bin_of(const pa_arena *a, size_t size);
bool pa_grow_spans(pa_arena *a);

/* Puts a spare span, which must exist, into the ring between two neighbours. */
static inline uint32_t insert_span(pa_arena *a, uint32_t below, uint32_t above, size_t offset,
                                   size_t size) {
    span *spans = a->spans;
    uint32_t slot = a->spare;
    a->spare = spans[slot].next;
    spans[slot].offset = offset;
    spans[slot].size = size;
    spans[slot].below = below;
    spans[slot].above = above;
    spans[below].above = slot;
    spans[above].below = slot;
    return slot;
}

/* Takes a span out of the ring, and keeps it for reuse. */
static inline void remove_span(pa_arena *a, uint32_t slot) {
    span *s = &a->spans[slot];
    a->spans[s->below].above = s->above;
    a->spans[s->above].below = s->below;
    s->state = SPARE;
    s->next = a->spare;
    a->spare = slot;
}

/* ---- slab.c: the memory of the slab and of the table of adopted blocks ---- */

/* Sets `base`, `adopted`, `chunks`, `mapped` and the capacity. `others` is the list of all other
 * arenas, which must not change meanwhile. */
bool pa_map_slab(pa_arena *a, const pa_arena *others);
void pa_unmap_slab(pa_arena *a);
/* Raises `mapped` until `size` more bytes fit above the offset, or returns false. */
bool pa_grow_slab(pa_arena *a, size_t size);
/* Lowers `mapped` towards the offset, in a slab that has a `commit`. Returns by how much. */
size_t pa_shrink_slab(pa_arena *a);

static inline bool has_room(pa_arena *a, size_t size) {
    return LIKELY(size <= a->mapped - a->stats.offset) || pa_grow_slab(a, size);
}

/* Drops the whole pages in a range, and returns their size. The table's pages for it go too. */
size_t pa_discard(pa_arena *a, size_t offset, size_t size);

/* ---- purge.c: which dead pages go back to the system ---- */

/* Readies a range for a block that was just placed there. Until it returns, another thread's purge
 * may clear the range, and its entries in the table of adopted blocks. */
void pa_warm_up(pa_arena *a, size_t offset, size_t end);
/* Each sweeps the arena, and returns the count of spans. Each may let go of the lock for a while.
 * Pages that are newly found dead count as idle from `dead_since`. */
size_t pa_purge_idle(pa_arena *a, double now, double dead_since);
size_t pa_purge_all(pa_arena *a);
bool pa_is_safe_from_purge(const pa_arena *a, const span *s);

/* ---- decay.c: when they go back ---- */

void pa_decay_init(pa_arena *a);
void pa_poll_and_unlock(pa_arena *a);

static inline bool is_poll_due(const pa_arena *a) {
    return a->stats.allocs >= a->poll_at;
}

static inline void unlock_after_alloc(pa_arena *a) {
    UNLIKELY(is_poll_due(a)) ? pa_poll_and_unlock(a) : lock_release(&a->lock);
}

static inline void unlock_after_free(pa_arena *a) {
    UNLIKELY(a->free_budget < 0) ? pa_poll_and_unlock(a) : lock_release(&a->lock);
}

/* ---- blocks.c ---- */

pa_status pa_free_or_defer(pa_arena *a, span *s);

/* ---- inspect.c ---- */

void pa_note_refusal(pa_arena *a, size_t nbytes);

/* ---- peak.c ---- */

/* A block was made or changed or, unless `alive`, is about to die. */
void pa_peak_update(pa_arena *a, const span *s, bool alive);
void pa_peak_free(pa_peak *peak);

/* ---- watch.c: each is called only if there are logs ---- */

#define COLD __attribute__((cold))
COLD void pa_log_block(pa_arena *a, pa_event_kind kind, const span *s);
COLD void pa_log_refusal(pa_arena *a);
COLD void pa_log_floor(pa_arena *a);
COLD void pa_log_before_reset(pa_arena *a);
COLD void pa_log_after_reset(pa_arena *a, bool retain);

static inline void log_event(pa_arena *a, pa_event_kind kind, const span *s) {
    if (UNLIKELY(a->logs)) pa_log_block(a, kind, s);
}

/* ---- fill.c: all that writes to the slab ---- */

void pa_fill(const pa_arena *a, size_t offset, size_t nbytes, uint32_t word);

/* Poisons a range that no longer belongs to a block, and takes it off the live bytes. */
static inline void mark_dead(pa_arena *a, size_t offset, size_t size) {
    if (UNLIKELY(a->poison)) {
        pa_fill(a, offset, size, PA_POISON);
        a->stats.poison_fills++;
    }
    if (!a->config.fill) TRACK_DEAD(a->base + offset, size);
    a->stats.live_bytes -= size;
    a->free_budget -= (int64_t)size;
}

/* Ends a block, so that its handles go stale. The caller sets the span's new state. */
static inline void kill_block(pa_arena *a, span *s) {
    mark_dead(a, s->offset, s->size);
    s->id = 0;
}

#endif
