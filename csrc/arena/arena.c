/* The arena itself: creation, references, settings and fork. */
#include "internal.h"

#include <pthread.h>
#include <stdlib.h>

/* Every arena is locked across a fork, so that the child finds none in the middle of a change. */
static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;
static bool has_fork_handlers;
static pa_arena *newest;

static void before_fork(void) {
    pthread_mutex_lock(&registry_mutex);
    for (pa_arena *a = newest; a; a = a->older) {
        lock_acquire(&a->lock);
        lock_wait_until_free(&a->purge_lock);
    }
}

static void after_fork(void) {
    for (pa_arena *a = newest; a; a = a->older) lock_release(&a->lock);
    pthread_mutex_unlock(&registry_mutex);
}

static void add_fork_handlers(void) {
    has_fork_handlers = pthread_atfork(before_fork, after_fork, after_fork) == 0;
}

static bool map_and_register(pa_arena *a) {
    pthread_mutex_lock(&registry_mutex);
    bool mapped = pa_map_slab(a, newest);
    if (mapped) {
        a->older = newest;
        if (newest) newest->newer = a;
        newest = a;
    }
    pthread_mutex_unlock(&registry_mutex);
    return mapped;
}

static void unregister_arena(pa_arena *a) {
    pthread_mutex_lock(&registry_mutex);
    if (a->older) a->older->newer = a->newer;
    *(a->newer ? &a->newer->older : &newest) = a->older;
    pthread_mutex_unlock(&registry_mutex);
}

static void free_arena(pa_arena *a) {
    if (!a->config.fill) TRACK_LIVE(a->base, a->stats.high_water);
    pa_unmap_slab(a);
    pa_peak_free(a->peak);
    free(a->spans);
    free(a);
}

static bool is_valid(const pa_config *config) {
    size_t alignment = config->alignment;
    if (alignment < 16 || alignment > 4096 || (alignment & (alignment - 1))) return false;
    if (!config->slab) return !config->fill && !config->commit;
    return config->capacity && (uintptr_t)config->slab % alignment == 0;
}

pa_status pa_create(const pa_config *given, pa_arena **out) {
    pa_config config = given ? *given : (pa_config){0};
    if (!config.alignment) config.alignment = 64;
    if (!out || !is_valid(&config)) return PA_INVALID;
    if (config.capacity > MAX_CAPACITY) return PA_NO_MEMORY;
    pthread_once(&fork_handlers_once, add_fork_handlers);
    pa_arena *a = has_fork_handlers ? calloc(1, sizeof *a) : NULL;
    if (!a) return PA_NO_MEMORY;

    a->config = config;
    a->poison = config.poison;
    a->shift = (unsigned)__builtin_ctzll(config.alignment);
    atomic_init(&a->references, 1);
    pa_decay_init(a);
    if (!pa_grow_spans(a) || !map_and_register(a)) {
        free_arena(a);
        return PA_NO_MEMORY;
    }
    *out = a;
    return PA_OK;
}

void pa_retain(pa_arena *a) {
    atomic_fetch_add_explicit(&a->references, 1, memory_order_relaxed);
}

void pa_release(pa_arena *a) {
    if (!a || atomic_fetch_sub_explicit(&a->references, 1, memory_order_acq_rel) != 1) return;
    pa_config config = a->config;
    unregister_arena(a);
    free_arena(a);
    if (config.destroy) config.destroy(config.context);
}

static void set_flag(pa_arena *a, bool *which, bool on) {
    lock_acquire(&a->lock);
    pa_flush_cache(a);
    *which = on;
    pa_poll_and_unlock(a);
}

static bool get_flag(pa_arena *a, const bool *which) {
    lock_acquire(&a->lock);
    bool on = *which;
    lock_release(&a->lock);
    return on;
}

void pa_close(pa_arena *a) {
    set_flag(a, &a->closed, true);
}

void pa_set_poison(pa_arena *a, bool on) {
    set_flag(a, &a->poison, on);
}

bool pa_is_closed(pa_arena *a) {
    return get_flag(a, &a->closed);
}

bool pa_poisons(pa_arena *a) {
    return get_flag(a, &a->poison);
}

void *pa_base(const pa_arena *a) {
    return a->base;
}

uint64_t pa_epoch(const pa_arena *a) {
    return atomic_load_explicit(&a->epoch, memory_order_relaxed);
}

const char *pa_status_text(pa_status status) {
    switch (status) {
    case PA_OK: return "ok";
    case PA_EXHAUSTED: return "the arena is exhausted";
    case PA_NO_MEMORY: return "the system refused memory for the arena";
    case PA_CLOSED: return "the arena is closed";
    case PA_STALE: return "the block is dead";
    case PA_DOUBLE_FREE: return "the block was already freed";
    case PA_NOT_PINNED: return "the block is not pinned";
    case PA_NOT_OWNER: return "the block is adopted, and only its owner frees it";
    case PA_INVALID: return "an argument is out of range";
    }
    return "unknown status";
}
