/* pinarena: a bump arena with counted pins and a reset that respects them.
 *
 * Every function is thread-safe, returns a status or NULL on failure, and never aborts. A forked
 * child has a working copy of each arena. The bookkeeping lives outside the slab, so the slab may
 * be memory that the host cannot touch.
 *
 * It needs 64-bit Linux, pthreads, and GCC or Clang. No function is safe in a signal handler. Hold
 * a reference to an arena for as long as you use a pointer into it.
 *
 * There are two kinds of block. A step block lives until pa_free or pa_reset. An adopted block
 * lives until its owner frees it, and no reset touches it.
 */
#ifndef PINARENA_H
#define PINARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A shared build exports what this header declares, and nothing else. */
#ifdef PINARENA_SHARED
#pragma GCC visibility push(default)
#endif

/* NaN as float16, bfloat16, float32 and float64, and a wild index as an integer. */
#define PA_POISON 0x7FF87FF8

typedef struct pa_arena pa_arena;

typedef enum {
    PA_OK,
    PA_EXHAUSTED,   /* no hole fits, and the offset cannot grow that far */
    PA_NO_MEMORY,   /* the system refused the mapping or the bookkeeping */
    PA_CLOSED,      /* pa_close was called */
    PA_STALE,       /* the block is dead */
    PA_DOUBLE_FREE, /* the block's free is already deferred */
    PA_NOT_PINNED,  /* an unpin at count zero */
    PA_NOT_OWNER,   /* pa_free of an adopted block */
    PA_INVALID      /* a bad argument */
} pa_status;

const char *pa_status_text(pa_status status);

/* ---- Lifetime ---- */

typedef struct {
    size_t capacity;  /* a hard cap; 0 allows as much as the machine's memory */
    size_t alignment; /* a power of two from 16 to 4096; 0 means 64 */
    bool poison;

    /* Optional: the caller's own slab of `capacity` bytes, in place of a mapping. */
    void *slab;
    void *context;
    /* Writes `word` over a range of a slab that the host cannot touch. It may run under the
     * arena's lock, so it must not call the arena. */
    void (*fill)(void *context, void *start, size_t nbytes, uint32_t word);
    void (*destroy)(void *context); /* runs at the last pa_release */
    /* For a slab whose addresses start with no memory. Gives memory to its first `nbytes`, may take
     * it from the rest, and returns how many bytes now have it: fewer than `nbytes` if there is too
     * little. It runs under the arena's lock, when the offset grows and at pa_trim. */
    size_t (*commit)(void *context, size_t nbytes);
} pa_config;

/* The new arena has one reference. A NULL config takes every default. */
pa_status pa_create(const pa_config *config, pa_arena **out);
void pa_retain(pa_arena *arena);
void pa_release(pa_arena *arena); /* the last one unmaps the slab */
void pa_close(pa_arena *arena);   /* refuses new blocks and purges; all else goes on working */
void pa_set_poison(pa_arena *arena, bool on);

/* ---- Blocks by handle ---- */

/* An id is never issued twice, so a dead handle cannot name a live block. */
typedef struct {
    uint64_t id;
    uint32_t slot;
} pa_handle;

typedef struct {
    pa_handle handle;
    void *ptr;
    size_t nbytes; /* rounded up to the alignment */
} pa_block;

enum {
    PA_ADOPTED = 1,            /* an option of pa_alloc, and a flag of pa_info */
    PA_ZEROED = 2,             /* an option of pa_alloc; the rest are flags of pa_info */
    PA_EXEMPT = 4,             /* was alive at a pa_mark_step_boundary */
    PA_DEFERRED = 8,           /* freed while pinned: dies at its last unpin */
    PA_DEFERRED_TO_RESET = 16, /* deferred across a reset: dies at a reset after its last unpin */
    PA_RETAINED = 32,          /* dead, and not issued again until the next reset */
    PA_DOOMED = PA_DEFERRED_TO_RESET /* an older name */
};

/* A label is the caller's own number, which pa_list gives back. */
pa_status pa_alloc(pa_arena *arena, size_t nbytes, unsigned options, uint32_t label, pa_block *out);
/* Frees a step block, or defers that while it is pinned. A dead handle is counted and ignored. */
pa_status pa_free(pa_arena *arena, pa_handle block);
/* The owner's free, for either kind of block. A dead handle is not counted. */
pa_status pa_drop(pa_arena *arena, pa_handle block);
pa_status pa_pin(pa_arena *arena, pa_handle block, uint32_t label);
pa_status pa_unpin(pa_arena *arena, pa_handle block);
/* The same, for a caller who knows which pins remain: `label` becomes the block's pin label. */
pa_status pa_unpin_leaving(pa_arena *arena, pa_handle block, uint32_t label);

/* ---- Adopted blocks by address, in the shape of malloc ---- */

void *pa_malloc(pa_arena *arena, size_t nbytes);
void *pa_calloc(pa_arena *arena, size_t count, size_t size);
/* Resizes in place when it can. It cannot move a block in a slab that has a `fill`. */
void *pa_realloc(pa_arena *arena, void *ptr, size_t nbytes);
/* Ignores NULL, and any address at which no live adopted block starts. */
void pa_mfree(pa_arena *arena, void *ptr);
/* The live adopted block that starts at `ptr`, or PA_INVALID. */
pa_status pa_find(pa_arena *arena, const void *ptr, pa_block *out);

/* ---- Steps ---- */

/* Kills every unpinned step block, and rewinds the offset to the end of the highest survivor: the
 * floor. Bytes killed below the floor, or all killed bytes with `retain`, are not issued until the
 * next reset. */
void pa_reset(pa_arena *arena, bool retain);
/* Exempts the blocks that are alive now from all later resets. */
void pa_mark_step_boundary(pa_arena *arena);

/* ---- Giving memory back ---- */

/* Dead pages are purged, that is, handed back to the system, once they have lain unused for this
 * many seconds, or longer where the program has come back for them before. The default is 1, and
 * INFINITY is never. Purging happens inside calls that allocate, free or reset. It leaves alone the
 * caller's own slab, and an arena that poisons. */
pa_status pa_set_decay(pa_arena *arena, double seconds);
double pa_get_decay(pa_arena *arena);
/* Hands whole unused pages back to the system now, and returns their size in bytes. The caller's
 * own slab gives only what its `commit` takes from above the offset, and nothing under poison. */
size_t pa_trim(pa_arena *arena);
/* Says that the arena's owner is done with it, though some blocks may live on and be resized. As
 * after pa_close, dead pages are purged now, and from now on as they die. */
void pa_retire(pa_arena *arena);
/* Says that only the arena's owner can still reach a step block, so that pa_retire frees it. An
 * adopted or dead block is ignored. */
void pa_abandon(pa_arena *arena, pa_handle block);

/* ---- Inspection ---- */

/* Always, offset = live_bytes + free_bytes + retained_bytes. */
typedef struct {
    size_t capacity, offset, floor, high_water;
    size_t live_bytes, free_bytes, retained_bytes;
    size_t deferred_bytes, pinned_bytes; /* parts of live_bytes */
    size_t pinned_high_water, live_high_water;
    uint64_t epoch; /* resets so far */
    uint64_t allocs, stale_frees, poison_fills;
    uint64_t refusals;    /* requests that met PA_EXHAUSTED */
    size_t refused_bytes; /* the size of the latest of them */
} pa_stats;

typedef struct {
    uint64_t id;
    size_t offset, nbytes;
    uint64_t epoch;     /* when it was allocated */
    uint32_t label;     /* given to pa_alloc */
    uint32_t pin_label; /* the latest label other than 0 given to pa_pin, while pins stand */
    uint32_t pins;
    uint32_t flags;
} pa_info;

/* The arena at the moment when it refused a request. */
typedef struct {
    size_t request;
    size_t live_bytes, retained_bytes;
    size_t free_bytes; /* in holes and above the offset, within the bytes that are mapped */
    size_t largest_hole;
} pa_refusal;

void *pa_base(const pa_arena *arena);
uint64_t pa_epoch(const pa_arena *arena);
bool pa_poisons(pa_arena *arena);
bool pa_is_closed(pa_arena *arena);
void pa_get_stats(pa_arena *arena, pa_stats *out);
/* The capacity, but for an arena that has a `commit`, or no cap in a process whose address space is
 * limited. That maps its slab as it fills, and gives PA_EXHAUSTED when it is refused more. */
size_t pa_mapped_bytes(pa_arena *arena);
/* The largest request that would succeed now, within the bytes that are mapped. */
size_t pa_largest_hole(pa_arena *arena);
/* The latest request that met PA_EXHAUSTED. It is all zeros if there was none. */
void pa_get_refusal(pa_arena *arena, pa_refusal *out);
/* PA_OK if the block is alive, else PA_STALE. `out` may be NULL. */
pa_status pa_describe(pa_arena *arena, pa_handle block, pa_info *out);
/* Writes up to `room` live and retained blocks in address order; returns how many there are. */
size_t pa_list(pa_arena *arena, pa_info *out, size_t room);
/* Verifies the internal invariants. Returns NULL, or the text of the first that is broken. */
const char *pa_check(pa_arena *arena);

/* ---- Watching ---- */

typedef enum {
    PA_EVENT_BLOCK,   /* `block` was allocated, or its size, pins or deferred free changed */
    PA_EVENT_FREE,    /* `block` was freed */
    PA_EVENT_KILL,    /* the reset that follows killed `block` */
    PA_EVENT_RESET,   /* `block.offset` is the floor; `block.flags` is PA_RETAINED for `retain` */
    PA_EVENT_FLOOR,   /* the floor is now `block.offset` */
    PA_EVENT_REFUSAL, /* a request for `block.nbytes` met PA_EXHAUSTED, with `block.offset` bytes
                         free and `block.epoch` in the largest hole */
} pa_event_kind;

typedef struct {
    uint64_t time; /* CLOCK_MONOTONIC, in nanoseconds; equal only for events of one moment */
    pa_info block;
    uint32_t kind;
} pa_event;

/* The caller sets `events` and `room`, and may read the rest after pa_stop_log. */
typedef struct pa_log {
    pa_event *events;
    size_t room, count;
    uint64_t dropped; /* events that came after the room was used up */
    uint64_t start, latest;
    struct pa_log *next;
} pa_log;

/* Logs each live and retained block, and then every change until pa_stop_log. Several logs may run
 * on one arena. */
pa_status pa_start_log(pa_arena *arena, pa_log *log);
void pa_stop_log(pa_arena *arena, pa_log *log);

/* From now on the arena remembers its blocks as they were when the most bytes were live. That costs
 * a constant time for each event. If the system ever refuses it the memory for that, it forgets the
 * peak, and this gives PA_NO_MEMORY from then on. */
pa_status pa_watch_peak(pa_arena *arena);
/* As pa_list, for the live blocks of that moment, in any order. */
size_t pa_list_peak(pa_arena *arena, pa_info *out, size_t room);
size_t pa_peak_bytes(pa_arena *arena);

/* Gives the label for each block that is made by address. It runs in the allocating thread without
 * the arena's lock, and so may still be running after it is replaced. NULL turns it off. */
typedef uint32_t (*pa_labeller)(pa_arena *arena);
void pa_set_labeller(pa_arena *arena, pa_labeller labeller);

#ifdef PINARENA_SHARED
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif
#endif
